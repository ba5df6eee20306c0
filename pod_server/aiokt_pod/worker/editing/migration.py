"""A walk over all that an instance holds, which finds the changes that would make it the new code's."""

import asyncio
import contextlib
import functools
import gc
import logging
from collections import deque
from collections.abc import Callable, Iterable
from types import (
    AsyncGeneratorType,
    CellType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any

from aiokt_pod.worker.editing import project
from aiokt_pod.worker.editing.project import CannotKeep
from aiokt_pod.worker.editing.successors import Successors

# These lead to the whole process.
_BOUNDARY = (type, ModuleType, CodeType, FrameType, TracebackType, asyncio.AbstractEventLoop, logging.Logger)
_SUSPENDED = (GeneratorType, CoroutineType, AsyncGeneratorType)
_set_class = vars(object)["__class__"].__set__  # whatever `__setattr__` would say


class Migration:
    """Nothing changes until `apply`."""

    def __init__(self, successors: Successors) -> None:
        self.classes: dict[type, type] = {}  # those that have instances, and their successors
        self.attributes: set[str] = set()  # of those instances
        self.reached: dict[int, object] = {}
        self._successors = successors
        self._instances: list[object] = []
        self._changes: list[Callable[[], object]] = []

    def include(self, roots: Iterable[object]) -> None:
        """Raises CannotKeep."""
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if id(value) not in self.reached:
                self.reached[id(value)] = value
                if not issubclass(type(value), _BOUNDARY):
                    waiting += self._visit(value)

    def apply(self) -> None:
        for change in self._changes:
            change()
        for instance in self._instances:  # last, since a slot belongs to the old class
            _set_class(instance, self.classes[type(instance)])

    def _visit(self, value: Any) -> list[object]:
        kind, successor = type(value), self._successors.of
        if str(kind.__module__).startswith(("aiokt_pod.", "aiokt._client.")):
            return []
        if kind is FunctionType:
            is_named = project.is_own(value.__code__.co_filename) and "<" not in value.__qualname__
            return [] if is_named else [*(value.__closure__ or ()), value.__defaults__, vars(value)]
        held = [each for each in gc.get_referents(value) if each is not kind and not project.is_scalar(each)]
        if kind in _SUSPENDED:
            frame = value.gi_frame if kind is GeneratorType else None
            if frame is not None and project.is_own(frame.f_code.co_filename):
                self._successors.code_for(frame.f_code, frame.f_globals, unchanged=True)
            return [each for each in held if type(each) is not dict or "__builtins__" not in each]
        if kind is MethodType or successor(value) is not value:
            return held  # whoever holds it gets another
        if (new := successor(kind)) is not kind:
            self.classes[kind] = new
            self.attributes.update(getattr(value, "__dict__", ()))
            self._instances.append(value)
        if stale := {id(each) for each in held if successor(each) is not each}:
            self._replace_in(value, stale)
        return held

    def _replace_in(self, holder: Any, stale: set[int]) -> None:
        kind, successor = type(holder), self._successors.of
        reachable: list[object] = []

        def plan(contents: Iterable[object], change: Callable[..., object], *arguments: object) -> None:
            if found := [each for each in contents if id(each) in stale]:
                reachable.extend(found)
                self._changes.append(functools.partial(change, *arguments, successor))

        if issubclass(kind, dict):
            plan([*dict.keys(holder), *dict.values(holder)], _replace_in_dict, holder)
        elif issubclass(kind, list | deque):
            plan(list(holder), _replace_in_sequence, holder)
        elif issubclass(kind, set):
            plan(list(holder), _replace_in_set, holder)
        elif issubclass(kind, functools.partial):
            plan([holder.func, holder.args], _replace_in_partial, holder)
        elif kind is CellType:
            plan([holder.cell_contents], _replace_in_slot, holder, vars(CellType)["cell_contents"])
        for base in kind.__mro__:
            for name, slot in vars(base).items():
                is_writable = "__slots__" in vars(base) or name == "default_factory"
                if is_writable and type(slot) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        plan([slot.__get__(holder)], _replace_in_slot, holder, slot)
        if type(attributes := getattr(holder, "__dict__", None)) is dict:
            plan(list(attributes.values()), _replace_in_dict, attributes)
        if stale - set(map(id, reachable)) and not asyncio.isfuture(holder):
            raise CannotKeep(
                f"the instance holds a {kind.__qualname__}, in which old code cannot be replaced"
            )


_Successor = Callable[[Any], Any]


def _replace_in_dict(holder: dict[Any, Any], successor: _Successor) -> None:
    items = list(holder.items())
    if rekeyed := any(successor(key) is not key for key, _ in items):
        holder.clear()  # so that the order stays
    for key, value in items:
        if rekeyed or successor(value) is not value:
            holder[successor(key)] = successor(value)


def _replace_in_sequence(holder: list[Any], successor: _Successor) -> None:
    for index, item in enumerate(list(holder)):
        if successor(item) is not item:
            holder[index] = successor(item)


def _replace_in_set(holder: set[Any], successor: _Successor) -> None:
    for item in [item for item in holder if successor(item) is not item]:
        holder.discard(item)
        holder.add(successor(item))


def _replace_in_partial(holder: Any, successor: _Successor) -> None:
    holder.__setstate__((successor(holder.func), successor(holder.args), holder.keywords, vars(holder)))


def _replace_in_slot(holder: object, slot: Any, successor: _Successor) -> None:
    slot.__set__(holder, successor(slot.__get__(holder)))
