"""What a target offers to callers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from aiokt.wire.codecs import declared
from aiokt.wire.schema.status import Interface, MethodInfo
from aiokt.wire.signatures import signature_of


class TargetMethods:
    """A function, or one method of an instance."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._body = body_of(function)
        self.is_async = inspect.iscoroutinefunction(self._body) or inspect.isasyncgenfunction(self._body)

    @functools.cached_property
    def convert(self) -> Callable[[tuple[Any, ...], dict[str, Any]], declared.Arguments] | None:
        """Turns a JSON caller's arguments into the declared types."""
        return declared.converter(self.function, batched=hasattr(self.function, "__aiokt_batched__"))

    @property
    def needs_loop(self) -> bool:
        """Also if a sync decorator hides an `async def`."""
        return self.is_async or TargetMethods(inspect.unwrap(self._body)).is_async

    def describe(self) -> MethodInfo:
        # Not by what it wraps: a decorator may collect a generator's items into one value.
        streams = inspect.isgeneratorfunction(self._body) or inspect.isasyncgenfunction(self._body)
        try:
            parameters = list(signature_of(self.function).parameters.values())
        except (TypeError, ValueError):  # written in C
            parameters = []
        names = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        return MethodInfo(streams, self.is_async, names)


def body_of(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isroutine(function) or inspect.iscoroutinefunction(function):
        return function
    return type(function).__call__


def offers_of(instance: object, next_class: type | None = None) -> dict[str, TargetMethods]:
    """The public methods of its class, or of the one that it is about to have. No property is evaluated."""
    cls = next_class or type(instance)

    def bind(name: str) -> Any:
        if next_class is None:
            return getattr(instance, name) if name != "__call__" else instance
        member = inspect.getattr_static(cls, name)
        return member.__get__(instance, cls) if hasattr(type(member), "__get__") else member

    offers = {"": TargetMethods(bind("__call__"))} if "__call__" in dir(cls) else {}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        if not name.startswith("_") and _is_method(member) and callable(bound := bind(name)):
            offers[name] = TargetMethods(bound)
    return offers


def interface_of(offers: dict[str, TargetMethods], target: object) -> Interface:
    return Interface({name: offer.describe() for name, offer in offers.items()}, batch_sizes(target))


def batch_sizes(target: object) -> dict[str, int]:
    """Of a batched function, or of a class's batched methods, the private ones too."""
    is_class = issubclass(type(target), type)
    members = [inspect.getattr_static(target, name, None) for name in dir(target)] if is_class else [target]
    functions = (each.__func__ if isinstance(each, staticmethod | classmethod) else each for each in members)
    return {
        function.__name__: size
        for function in functions
        if inspect.isfunction(function) and (size := vars(function).get("__aiokt_batched__"))
    }


def _is_method(member: object) -> bool:
    binders = classmethod, functools.partialmethod, functools.singledispatchmethod
    return isinstance(member, binders) or (callable(member) and not isinstance(member, type))
