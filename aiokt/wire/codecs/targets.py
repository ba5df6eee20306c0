"""Targets with no importable source (a notebook's, a lambda, a closure), sent by value."""

import functools
import operator
import pickle
import pkgutil
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, cast

from aiokt.wire.codecs import classes, pickled, source_lines
from aiokt.wire.errors import SerializationError, VersionMismatchError
from aiokt.wire.hooks import MAIN_ALIAS
from aiokt.wire.signatures import annotations_of

_FORMAT = b"aiokt-target-1"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MAIN_NAMES = ("__main__", MAIN_ALIAS)
_CACHED = type(functools.cache(len))


class Script(NamedTuple):
    """A script that a worker can import."""

    module: str  # its name there
    variables: Collection[str]  # what importing it defines


def dump_target(target: object) -> bytes:
    return _dump(_TargetPickler(), target)


def dump_target_with_references(target: object, script: Script | None) -> tuple[bytes, bool]:
    """For a target that `dump_target` refuses. Also says whether the script must be imported first."""
    pickler = _ReferringPickler(script)
    return _dump(pickler, target), pickler.uses_script


def _dump(pickler: "_TargetPickler", target: object) -> bytes:
    try:
        # The last two fill up while the first two are pickled.
        document = pickler.run((target, list(_annotated_classes(target)), pickler.defined, pickler.lines))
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
    target, _, *more = pickled.decode(document)
    defined, lines, *_ = more or ({}, {})  # The first release sent neither.
    for name, definition in defined.items():  # Where pickle looks for them, as for a pool of processes.
        vars(sys.modules["__main__"]).setdefault(name, definition)
    source_lines.install(lines)
    return target


class _TargetPickler(pickled.Pickler):
    def __init__(self) -> None:
        super().__init__(inline=True)
        self.defined: dict[str, object] = {}  # The script's or notebook's functions and classes that go.
        self.lines: source_lines.Lines = {}
        self._main = vars(sys.modules["__main__"])

    def class_maker(self, cls: type) -> Callable[..., type]:
        return _make_carried

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            make, fields = self.dispatch_table[kind](value)
            file = next(index for index, field in enumerate(fields) if type(field) is str)
            return make, (*fields[:file], source_lines.record(value, self.lines), *fields[file + 1 :])
        if name := self._name_in_main(value):
            if kind is types.FunctionType or issubclass(kind, type):
                self.defined[name] = value
            elif kind not in self.dispatch_table and isinstance(value.__reduce_ex__(5), str):
                raise pickle.PicklingError(f"only its name, {name}, can be pickled")
        elif kind is _CACHED and value.__module__ in _MAIN_NAMES:
            raise pickle.PicklingError("only its name can be pickled")
        return super().reducer_override(value)

    def _name_in_main(self, value: Any) -> str | None:
        """The name of what the script or notebook defines at its top level."""
        if _attribute(value, "__module__") not in _MAIN_NAMES:
            return None
        name = _attribute(value, "__name__")
        return name if isinstance(name, str) and self._main.get(name) is value else None


class _ReferringPickler(_TargetPickler):
    """Takes from the script what that defines, and from any module the globals that cannot be pickled."""

    def __init__(self, script: Script | None) -> None:
        super().__init__()
        self._script = script
        self.uses_script = False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Call:
            return value.function, value.arguments
        if (name := self._name_in_main(value)) and (reference := self._reference(self._main, name)):
            return reference.function, reference.arguments
        if kind is _CACHED and not _is_importable(value):
            wrap = _Call(functools.partial(functools.lru_cache, **value.cache_parameters()))
            state = {name: held for name, held in vars(value).items() if name != "cache_parameters"}
            return operator.call, (wrap, value.__wrapped__), state
        if kind is functools.cached_property:  # It holds a lock before Python 3.12.
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is typing.NewType and not _is_importable(value):
            return kind, (value.__name__, value.__supertype__)
        reduced = super().reducer_override(value)
        if kind is types.FunctionType and reduced is not NotImplemented and len(reduced) == 6:
            used = reduced[2][1]["__globals__"]
            for name, held in used.items():
                if _is_refused(held):
                    used[name] = self._reference(value.__globals__, name) or held
        return reduced

    def _reference(self, namespace: dict[str, Any], name: str) -> "_Call | None":
        module = namespace.get("__name__", "")
        if namespace is self._main:
            if self._script is None or name not in self._script.variables:
                return None
            module, self.uses_script = self._script.module, True
        elif getattr(sys.modules.get(module), "__dict__", None) is not namespace or not namespace.get(
            "__spec__"
        ):
            return None
        return _Call(pkgutil.resolve_name, f"{module}:{name}")


class _Call:
    """Stands for a call that the receiver makes. Pods of earlier releases have each function used so."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments


def _attribute(value: object, name: str) -> Any:
    """Without running a proxy's `__getattr__`."""
    try:
        base: Any = type if issubclass(type(value), type) else object
        return base.__getattribute__(value, name)
    except Exception:
        return None


def _is_importable(value: Any) -> bool:
    found = None if value.__module__ in _MAIN_NAMES else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _is_refused(value: object) -> bool:
    try:
        _TargetPickler().run(value)
    except Exception:
        return True
    return False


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
