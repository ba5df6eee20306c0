"""Lets a child that multiprocessing spawns find what the user's script defines.

The worker imports the script under this module's name; the child runs it again as `__mp_main__`.
"""

import sys

sys.modules[__name__] = sys.modules["__main__"]
