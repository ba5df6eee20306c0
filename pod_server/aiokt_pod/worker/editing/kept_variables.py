"""The variables of modules and classes that are state: changed since import, or shared with the instance."""

import ast
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import NamedTuple

from aiokt_pod.worker.editing import project
from aiokt_pod.worker.editing.migration import Migration
from aiokt_pod.worker.editing.project import CannotKeep
from aiokt_pod.worker.editing.successors import Successors


class _Kept(NamedTuple):
    module: ModuleType  # the new one
    path: str
    value: object
    is_original: bool  # the object that an import made, and so what the new import's stands for


class KeptVariables:
    """Making it adds them to `migration`, or raises CannotKeep. Nothing changes until `carry_over`."""

    def __init__(
        self,
        before: dict[str, ModuleType],
        after: dict[str, ModuleType],
        migration: Migration,
        successors: Successors,
    ) -> None:
        self._modules = list(after.values())
        self._migration = migration
        self._successors = successors
        self._kept: list[_Kept] = []
        for name, old in before.items():
            if name in after:
                self._find(old, after[name])

    def carry_over(self) -> None:
        displaced: dict[int, tuple[object, object]] = {}
        for module, path, old, is_original in self._kept:
            *outer, name = path.split(".")
            holder: object = module
            for part in outer:
                holder = getattr(holder, part, None)
            if holder is not None:
                fresh, value = vars(holder).get(name), self._successors.of(old)
                if is_original and not _is_constant(fresh) and type(fresh) is not object:
                    displaced[id(fresh)] = fresh, value
                    noted = project.as_imported(module)
                    noted[path] = noted[path]._replace(stand_in=id(value))
                setattr(holder, name, value)
        for module in self._modules if displaced else ():
            _rebind(module, lambda each: displaced.get(id(each), (each, each))[1])

    def _find(self, old: ModuleType, new: ModuleType) -> None:
        was, now, names = project.as_imported(old), project.as_imported(new), project.bindings(new)
        for path, value in project.bindings(old).items():
            first = was.get(path)
            if not self._is_state(old, path, value):
                continue
            outlines = [variable and variable.outline for variable in (first, now.get(path))]
            if path in names and (outlines[0] != outlines[1] or _source(old, path) != _source(new, path)):
                raise CannotKeep(f"{old.__name__}.{path} is in use, and the new code gives it another value")
            if path in names or first is None:
                self._successors.of(value)
                self._migration.include([value])
                is_original = first is not None and id(value) in (first.identity, first.stand_in)
                self._kept.append(_Kept(new, path, value, is_original))

    def _is_state(self, module: ModuleType, path: str, value: object) -> bool:
        is_rebound = project.is_rebound(module, path, value)
        if not project.is_data(value):  # a package gets each submodule as that is imported
            is_submodule = type(value) is ModuleType and value.__name__ == f"{module.__name__}.{path}"
            return is_rebound and not is_submodule
        first = project.as_imported(module).get(path)
        if first is None or first.outline != project.outline(value):
            return True
        is_shared = id(value) in self._migration.reached and type(value) is not object
        return not _is_constant(value) and (is_shared or is_rebound)


def _is_constant(value: object) -> bool:
    return project.is_scalar(value) or type(value) in (tuple, frozenset)


def _source(module: ModuleType, path: str) -> list[str]:
    return list(map(ast.dump, project.assignments(module, path)))


def _rebind(module: ModuleType, kept: Callable[[object], object]) -> None:
    """Its import may have taken hold of a variable's fresh value, in place of the one that stays."""
    for _, holder, name, value in project.members(module, module.__name__):
        if kept(value) is not value:
            setattr(holder, name, kept(value))
        elif type(value) is FunctionType and value.__globals__ is vars(module):
            value.__defaults__ = value.__defaults__ and tuple(map(kept, value.__defaults__))
            keywords = value.__kwdefaults__
            value.__kwdefaults__ = keywords and {name: kept(each) for name, each in keywords.items()}
