"""The project's modules in this process, and what their variables were when each had been imported."""

import ast
import enum
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from importlib import machinery
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_DEPTH, _WIDTH = 4, 200


class CannotKeep(Exception):
    """Says why the live instance cannot take the new code."""


class Variable(NamedTuple):
    identity: int
    outline: object
    stand_in: int | None = None  # the identity of the earlier version's object, if an edit kept that


class _Imported(NamedTuple):
    variables: dict[str, Variable]
    identities: dict[str, int]  # of its functions, classes and modules too


_imported: WeakKeyDictionary[ModuleType, _Imported] = WeakKeyDictionary()
_root = "\0"  # holds every checkout


class _NotingLoader(machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        note(module)


def watch(checkout: str) -> None:
    """From now on, note the variables of each of the project's modules as its import ends."""
    global _root
    _root = os.path.dirname(checkout) + os.sep
    finder_for = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_NotingLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(path: str) -> Any:
        if not is_own(path):
            raise ImportError(path)
        return finder_for(path)

    sys.path_hooks.insert(0, hook)
    forget_finders()


def forget_finders() -> None:
    for path in list(filter(is_own, sys.path_importer_cache)):
        del sys.path_importer_cache[path]


def is_own(path: object) -> bool:
    return isinstance(path, str) and path.startswith(_root)


def loaded() -> dict[str, ModuleType]:
    """Without asking any module for an attribute, at which a lazy one would import."""
    found = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            is_namespace = isinstance(names.get("__loader__"), machinery.NamespaceLoader)
            if is_own(names.get("__file__")) or (is_namespace and any(map(is_own, names["__path__"]._path))):
                found[name] = module
    return found


def defines(cls: type) -> bool:
    module = sys.modules.get(str(cls.__module__))
    return module is not None and is_own(object.__getattribute__(module, "__dict__").get("__file__"))


def members(holder: Any, module: str, prefix: str = "") -> Iterator[tuple[str, Any, str, Any]]:
    """The path, holder, name and value of all that a module and its own classes hold."""
    for name, value in list(vars(holder).items()):
        yield f"{prefix}{name}", holder, name, value
        if issubclass(type(value), type) and (value.__module__, value.__qualname__) == (
            module,
            prefix + name,
        ):
            yield from members(value, module, f"{prefix}{name}.")


def bindings(module: ModuleType) -> dict[str, Any]:
    """Its members by path, without what Python and metaclasses keep there."""
    return {
        path: value
        for path, holder, name, value in members(module, module.__name__)
        if not name.startswith(("__", "_abc_")) and not isinstance(holder, enum.EnumType)
    }


def is_data(value: object) -> bool:
    return not issubclass(type(value), type | ModuleType) and not hasattr(type(value), "__get__")


def note(*modules: ModuleType) -> None:
    """Once more when the whole project is imported, since one module may fill or patch another."""
    for module in modules:
        found = bindings(module).items()
        _imported[module] = _Imported(
            {path: Variable(id(value), outline(value)) for path, value in found if is_data(value)},
            {path: id(value) for path, value in found},
        )


def _noted(module: ModuleType) -> _Imported:
    if module not in _imported:
        note(module)
    return _imported[module]


def as_imported(module: ModuleType) -> dict[str, Variable]:
    return _noted(module).variables


def is_rebound(module: ModuleType, path: str, value: object) -> bool:
    """Whether the name was given this value after the import."""
    return _noted(module).identities.get(path) != id(value)


def assignments(module: ModuleType, path: str) -> list[ast.expr]:
    """What its source gives a variable. An outline tells little of a library's object, such as a dtype."""
    *classes, name = path.split(".")
    body = (
        _parse(Path(file).read_bytes()).body
        if (file := vars(module).get("__file__", "") or "").endswith(".py")
        else []
    )
    for cls in classes:
        body = [
            part for node in body if isinstance(node, ast.ClassDef) and node.name == cls for part in node.body
        ]
    nodes = (part for node in body if not isinstance(node, _SCOPES) for part in ast.walk(node))
    return [
        node.value
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None
        for target in getattr(node, "targets", None) or [getattr(node, "target")]  # noqa: B009
        if any(getattr(part, "id", None) == name for part in ast.walk(target))
    ]


@functools.lru_cache(maxsize=16)
def _parse(source: bytes) -> ast.Module:
    return ast.parse(source)


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS


def outline(value: Any, depth: int = _DEPTH) -> object:
    """Plain data that is equal for two values if they look alike, whichever version's classes they have."""
    kind = type(value)
    if kind is str and is_own(value):  # each version has a checkout of its own
        return value.removeprefix(_root).partition(os.sep)[2]
    if kind in _SCALARS:
        return value if kind in (str, bytes) else (kind.__name__, hex(value) if kind is int else repr(value))
    if issubclass(kind, type | FunctionType):
        return (value.__qualname__,)
    if issubclass(kind, enum.Enum):
        return kind.__qualname__, value._name_
    if issubclass(kind, os.PathLike) and kind.__module__.startswith("pathlib"):
        return outline(str(value))
    if kind.__module__ == "re" and hasattr(value, "pattern"):
        return value.pattern, value.flags
    parts: Any = ()
    if issubclass(kind, dict):
        parts = dict.items(value)
    elif issubclass(kind, list | tuple | set | frozenset) or kind.__name__ == "deque":
        parts = value
    elif defines(kind) or kind.__module__ in ("argparse", "types"):
        parts = getattr(value, "__dict__", {}).items()
    first = list(itertools.islice(parts, _WIDTH if depth else 0))
    inner = [outline(part, depth - 1) for part in first]
    return (
        kind.__qualname__,
        len(parts),
        sorted(inner, key=repr) if issubclass(kind, set | frozenset) else inner,
    )
