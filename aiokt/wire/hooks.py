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

_handle_loader: Callable[[dict[str, Any]], object] | None = None


def set_handle_loader(loader: Callable[[dict[str, Any]], object]) -> None:
    """Have `loader` turn what a handle's `__aiokt_state__()` gave back into a handle."""
    global _handle_loader
    _handle_loader = loader


def load_handle(state: dict[str, Any]) -> object:
    if _handle_loader is None:
        raise SerializationError("This process cannot receive a handle. Import aiokt in it first.")
    return _handle_loader(state)
