"""What the client and the worker tell the codecs. `import aiokt` loads this, so it needs no library."""

from collections.abc import Callable
from typing import Any

from aiokt.wire.errors import SerializationError

# The name under which a worker imports the user's script.
MAIN_ALIAS = "__aiokt_main__"

_handle_loader: Callable[[dict[str, Any]], object] | None = None


def set_handle_loader(loader: Callable[[dict[str, Any]], object]) -> None:
    """Have `loader` turn what a handle's `__aiokt_state__()` gave back into a handle."""
    global _handle_loader
    _handle_loader = loader


def load_handle(state: dict[str, Any]) -> object:
    if _handle_loader is None:
        raise SerializationError("This process cannot receive a handle. Import aiokt in it first.")
    return _handle_loader(state)
