"""Getting from a handle to the function or class that it serves."""

from typing import Any


def target_of(given: Any) -> Any:
    """The plain object, if `given` is a handle on one or a decorator's stand-in."""
    return given if isinstance(given, type) else getattr(given, "__aiokt_target__", given)
