"""For each class, function and module of the old version of a project, its place-taker in the new one."""

import enum
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from aiokt_pod.worker.editing import project
from aiokt_pod.worker.editing.project import CannotKeep


class Successors:
    def __init__(self, old: dict[str, ModuleType], new: dict[str, ModuleType]) -> None:
        self._old = {id(vars(module)) for module in old.values()}
        self._current = {id(vars(module)) for module in new.values()}
        self._new = {module.__name__: module for module in new.values()}
        self._old_names = {module.__name__ for module in old.values()}
        self._known: dict[int, tuple[object, Any]] = {}  # with the old one, so that its id is not used again
        self._codes: dict[str, list[CodeType]] = {}
        for name in old.keys() & new.keys():
            self._pair(old[name], new[name])

    def of(self, value: Any) -> Any:
        """`value` itself if it can stay. Raises CannotKeep if it must go, and nothing takes its place."""
        if id(value) not in self._known:
            if not issubclass(type(value), _REPLACED):
                return value
            self._known[id(value)] = value, self._find(value)
        return self._known[id(value)][1]

    def namespace_for(self, namespace: dict[str, Any]) -> dict[str, Any] | None:
        """If these are the globals of an earlier version of a module that still exists, the new ones."""
        is_old = project.is_own(namespace.get("__file__")) and id(namespace) not in self._current
        return (
            vars(self._new[namespace["__name__"]]) if is_old and namespace["__name__"] in self._new else None
        )

    def code_for(self, code: CodeType, namespace: dict[str, Any], *, unchanged: bool = False) -> CodeType:
        new = self.namespace_for(namespace)
        if new is not None and (file := new["__file__"]) not in self._codes:
            self._codes[file] = list(
                _nested(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True))
            )
        namesakes = (
            [c for c in self._codes[new["__file__"]] if c.co_qualname == code.co_qualname] if new else []
        )
        fitting = [each for each in namesakes if _body(each) == _body(code)]
        if not fitting and len(namesakes) == 1 and not unchanged:
            fitting = [each for each in namesakes if _signature(each) == _signature(code)]
        if not fitting:
            raise CannotKeep(f"the instance holds {code.co_qualname}, which has changed or gone")
        return fitting[0]

    def _pair(self, old: ModuleType, new: ModuleType) -> None:
        self._known[id(old)] = old, new
        after = {path: value for path, _, _, value in project.members(new, new.__name__)}
        bound = project.bindings(old)
        for path, _, _, value in project.members(old, old.__name__):
            if path in after and issubclass(type(value), type):
                if (value.__module__, value.__qualname__) == (old.__name__, path):
                    self._known[id(value)] = value, after[path]
            elif type(value) is object and type(after.get(path)) is object:  # a sentinel
                self._known[id(value)] = value, after[path]
            elif path in after and not (path in bound and project.is_rebound(old, path, value)):
                for before, now in zip(_layers(value), _layers(after[path]), strict=False):
                    if before is not now and (
                        getattr(before, "__qualname__", None) == path or _is_unnamed(before)
                    ):
                        self._known[id(before)] = before, now

    def _find(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, enum.Enum):
            return self._member(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            function, owner = self.of(value.__func__), self.of(value.__self__)
            return (
                value
                if function is value.__func__ and owner is value.__self__
                else MethodType(function, owner)
            )
        if issubclass(kind, ModuleType):
            if id(vars(value)) in self._old:
                raise CannotKeep(f"the instance holds the module {value.__name__}, which has gone")
            return value
        items = [self.of(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return (tuple if issubclass(kind, tuple) else frozenset).__new__(self.of(kind), items)

    def _class(self, cls: type) -> type:
        is_new = self._is_new(cls)
        if not is_new and any(base.__module__ in self._old_names for base in cls.__mro__):
            why = (
                "is made as the code runs"
                if "<locals>" in cls.__qualname__
                else "the new code does not define"
            )
            raise CannotKeep(f"the instance holds a {cls.__qualname__}, a class that {why}")
        return cls

    def _is_new(self, cls: type) -> bool:
        found: Any = self._new.get(cls.__module__)
        for name in cls.__qualname__.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        return found is cls

    def _member(self, member: Any) -> Any:
        if (kind := self.of(type(member))) is type(member):
            return member
        if member._name_ in kind.__members__:
            return kind[member._name_]
        if isinstance(member, enum.Flag) and all(flag._name_ in kind.__members__ for flag in member):
            return kind(sum(kind[flag._name_].value for flag in member))
        raise CannotKeep(f"the instance holds {kind.__qualname__}.{member._name_}, which has gone")

    def _function(self, old: FunctionType) -> FunctionType:
        """One that has no name in its module, such as a closure. It keeps its variables."""
        namespace = old.__globals__
        if not project.is_own(old.__code__.co_filename) or id(namespace) in self._current:
            return old
        code = self.code_for(old.__code__, namespace)
        defaults = self.of(old.__defaults__)
        new = FunctionType(code, self.namespace_for(namespace) or {}, old.__name__, defaults, old.__closure__)
        new.__kwdefaults__, new.__dict__, new.__qualname__ = old.__kwdefaults__, vars(old), old.__qualname__
        return new


_REPLACED = (type, enum.Enum, FunctionType, MethodType, ModuleType, tuple, frozenset)


def _is_unnamed(function: Any) -> bool:
    """A lambda, or what a factory or a decorator gave. Only its place in the module says which it is."""
    return (
        type(function) is FunctionType
        and "<" in function.__qualname__
        and project.is_own(function.__code__.co_filename)
    )


def _layers(value: Any) -> Iterator[Any]:
    """A function, and what it wraps."""
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    for _ in range(20):  # `__wrapped__` may go round in a circle
        if not (callable(value) and hasattr(type(value), "__get__")):
            return
        yield value
        value = inspect.getattr_static(value, "__wrapped__", None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _signature(code: CodeType) -> object:
    return code.co_freevars, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _body(code: CodeType) -> object:
    constants = [_body(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts]
    return code.co_code, code.co_names, constants, _signature(code)
