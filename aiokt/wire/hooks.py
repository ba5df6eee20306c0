"""What the client, the worker and the codecs tell each other. `import aiokt` loads it: no libraries."""

from collections.abc import Callable
from typing import Any

from aiokt.wire.errors import SerializationError

# A worker's other name for the user's script, and the one that the script's guard sees.
MAIN_ALIAS = "__aiokt_main__"
# What multiprocessing's children run as their `__main__`, if the worker's target came as a pickle.
PICKLED_MAIN = "__aiokt_pickled__"

# Lists the variables that follow a service's `cpus`, and so are not for a service that it deploys.
THREAD_DEFAULTS = "AIOKT_THREAD_DEFAULTS"

# Added to the root of a project that has modules which were loaded from a path. It lists them.
MODULES_FILE = ".aiokt-modules.json"

# Whether this process has ever had a `kt.Ref`. Until then no call looks for one among its arguments.
refs_exist = False

_handle_loader: Callable[[dict[str, Any]], object] | None = None
_ref_maker: Callable[[dict[str, Any], bool], object]


def set_ref_maker(maker: Callable[[dict[str, Any], bool], object]) -> None:
    """`maker` takes a ref's state, and whether the ref may hold a pickle."""
    global _ref_maker
    _ref_maker = maker


def set_handle_loader(loader: Callable[[dict[str, Any]], object]) -> None:
    """Have `loader` turn what a handle's `__aiokt_state__()` gave back into a handle."""
    global _handle_loader
    _handle_loader = loader


def load_handle(state: dict[str, Any]) -> object:
    """Or a ref."""
    if _handle_loader is None:
        raise SerializationError("This process cannot receive a handle. Import aiokt in it first.")
    return _ref_maker(state, False) if "ref" in state else _handle_loader(state)


def load_pickled_ref(state: dict[str, Any]) -> object:
    """Whoever loads a pickle trusts its sender, and so what the sender's refs hold."""
    return _ref_maker(state, True)
