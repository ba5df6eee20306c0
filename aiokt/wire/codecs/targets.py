"""Targets with no importable source (a notebook's, a lambda, a closure), sent by value."""

import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

from aiokt.wire.codecs import classes, pickled
from aiokt.wire.errors import SerializationError, VersionMismatchError
from aiokt.wire.signatures import annotations_of

_FORMAT = b"aiokt-target-1"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def dump_target(target: object) -> bytes:
    try:
        document = _TargetPickler(inline=True).run((target, list(_annotated_classes(target))))
    except Exception as error:
        raise pickled.unpicklable(target, getattr(target, "__name__", "the target"), error) from None
    return b"%b %b\n%b" % (_FORMAT, _PYTHON.encode(), cast(bytes, document))


def load_target(data: bytes) -> object:
    """Rebuild a target. From now on, the classes that it carries are the ones that their names mean."""
    header, _, document = data.partition(b"\n")
    form, _, python = header.partition(b" ")
    if form != _FORMAT:
        raise SerializationError("Cannot load the target: it is damaged, or was made by a later aiokt.")
    if python != _PYTHON.encode():
        raise VersionMismatchError(
            f"The target was defined in Python {python.decode(errors='replace')}, and the service runs "
            f"Python {_PYTHON}. Use an image with the same Python, or move the target into a module."
        )
    return pickled.decode(document)[0]


class _TargetPickler(pickled.Pickler):
    def class_maker(self, cls: type) -> Callable[..., type]:
        return _make_carried


def _make_carried(module: str, qualname: str, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    cls = pickled.make_class(module, qualname, make, args)
    if not pickled.is_complete(cls):  # Else the target was loaded where it was made.
        classes.carry(cls)
    return cls


def _annotated_classes(target: object) -> Iterator[type]:
    """The classes that only annotations written as strings mention, which pickle would leave behind."""
    owners = target.__mro__ if isinstance(target, type) else ()
    pending, seen = [target, *(member for owner in owners for member in vars(owner).values())], set()
    while pending:
        holder = pending.pop()
        holder = getattr(holder, "__wrapped__", holder)
        if not isinstance(holder, type | types.FunctionType):
            continue
        for name in re.findall(r"\w+", str(list(annotations_of(holder).values()))):
            cls = classes.find_defined(holder.__module__, name)
            if cls is not None and cls not in seen:
                seen.add(cls)
                pending.append(cls)
                yield cls
