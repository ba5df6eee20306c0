"""Lets a command import aiokt from a pod's runtime, whose libraries must come after the user's own."""

import importlib
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_runtime = os.path.normpath(os.path.join(_here, *[os.pardir] * 4))  # which holds aiokt_pod, and so aiokt

sys.path[:] = [*(entry for entry in sys.path if os.path.abspath(entry) != _here), _runtime]
del sys.modules[__name__]
importlib.import_module(__name__)
