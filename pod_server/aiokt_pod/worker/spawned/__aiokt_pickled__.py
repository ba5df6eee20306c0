"""The `__main__` of a child that multiprocessing spawns, if the worker's target came as a pickle.

It defines no other name, since that would hide the user's.
"""


def __getattr__(name: str) -> object:
    """The target is loaded only if the child needs something of it."""
    import os
    import sys

    if name.startswith("__"):
        raise AttributeError(name)
    from aiokt.wire.codecs.targets import load_target

    main = sys.modules["__main__"]
    del main.__getattr__
    with open(os.environ["AIOKT_PICKLED_TARGET"], "rb") as file:
        load_target(file.read())
    return getattr(main, name)
