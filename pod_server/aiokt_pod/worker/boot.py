"""A worker's first steps, run as a script by an interpreter that need not have aiokt.

The arguments are the directories of aiokt, aiokt_pod and msgpack, then the descriptors that `live` takes.
"""

import gc
import importlib.machinery
import importlib.util
import os
import sys


def _import_from(directory: str) -> None:
    """Import exactly this package, whatever else of that name is installed."""
    parent, name = os.path.split(directory)
    spec = importlib.machinery.PathFinder.find_spec(name, [parent])
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _boot(aiokt: str, aiokt_pod: str, msgpack: str, *descriptors: str) -> None:
    if sys.hexversion < 0x030B0000:
        sys.exit(f"aiokt needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}")
    gc.disable()  # until the worker is warm: importing makes much to scan, and no garbage
    if not sys.flags.safe_path:
        del sys.path[0]
    own_path = list(sys.path)
    # The server's msgpack is known to be recent, but is slow if it was built for another Python.
    is_native = os.path.exists(f"{msgpack}/_cmsgpack{importlib.machinery.EXTENSION_SUFFIXES[0]}")
    if is_native or not importlib.util.find_spec("msgpack"):
        _import_from(msgpack)
    _import_from(aiokt)
    _import_from(aiokt_pod)
    sys.path.append(os.path.dirname(msgpack))  # for uvloop, until the user's paths are set

    from aiokt_pod.worker.life import live

    live(own_path, *map(int, descriptors))


if __name__ == "__main__":
    _boot(*sys.argv[1:])
