"""The libraries that a receiver needs only for some values."""

import importlib
from typing import Any

from aiokt.wire.errors import SerializationError


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SerializationError(
            f"Cannot decode the value: it needs {name}, which the receiver cannot import ({error}). "
            f"For an argument, add {name} to the service's image. For a result, install it where you call."
        ) from None
