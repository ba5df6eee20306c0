"""pydantic's ValidationError, which keeps its faults in native code and has none in `args` or attributes."""

import contextlib
import reprlib
from collections.abc import Callable
from typing import Any

from aiokt.wire.codecs import classes, packed
from aiokt.wire.errors import SerializationError

_WRAPPED = {"value_error": ValueError, "assertion_error": AssertionError}


def is_validation_error(cls: type) -> bool:
    return classes.derives(cls, "pydantic_core", "ValidationError")


def describe(error: Any, encode: Callable[[object], bytes | None]) -> dict[str, Any]:
    """`encode` gives None for what cannot travel or does not fit, so the bulky inputs go last."""
    faults = []
    for fault in error.errors(include_url=False):
        context = {
            key: str(held) if isinstance(held, BaseException) else held
            for key, held in fault.get("ctx", {}).items()
        }
        fields = [fault["type"], fault["loc"], fault["msg"], reprlib.repr(fault["input"])]
        if document := encode([*fields, context]) or encode([*fields, {}]):
            faults.append((document, fault["input"]))
    return {
        "title": error.title[:1000],
        "options": list(error.__reduce__()[1][2:4]),  # the kind of input, and whether the text hides it
        "faults": [[document, encode(given)] for document, given in faults],
    }


def build(cls: Any, description: dict[str, Any]) -> Any:
    title, options = description["title"], description["options"]
    faults = []
    for document, given in description["faults"]:
        with contextlib.suppress(SerializationError):
            faults.append(_fault(cls, options, given, *packed.decode(document)))
    return cls.from_exception_data(title, faults, *options)


def _fault(
    cls: Any,
    options: list[Any],
    given: bytes | None,
    kind: str,
    place: tuple[Any, ...],
    message: str,
    shown: str,
    context: dict[str, Any],
) -> dict[str, Any]:
    from pydantic_core import PydanticCustomError

    fault: dict[str, Any] = {"type": kind, "loc": place, "input": shown}
    if given:
        with contextlib.suppress(SerializationError):
            fault["input"] = packed.decode(given)
    if kind in _WRAPPED and "error" in context:
        context["error"] = _WRAPPED[kind](context["error"])
    if context:
        fault["ctx"] = context
    with contextlib.suppress(KeyError, TypeError):  # It is not a kind that this pydantic knows.
        if cls.from_exception_data("", [fault], *options).errors()[0]["msg"] == message:
            return fault
    return fault | {"type": PydanticCustomError(kind, message, context or None)}
