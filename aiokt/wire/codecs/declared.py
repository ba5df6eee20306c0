"""Converts a JSON caller's arguments to the types that the target declares.

A parameter is converted only if its annotation holds something that JSON lacks: a dataclass, an enum, a
named tuple, a pydantic model, a date or time, a UUID, a Decimal or a path.
Every part of such a parameter is checked.
"""

import builtins
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import json
import pathlib
import re
import sys
import types
import typing
import uuid
from collections import abc
from collections.abc import Callable
from typing import Any

from aiokt.wire.codecs import classes
from aiokt.wire.signatures import annotations_of, signature_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_PARSERS: dict[Any, Callable[[str], Any]] = {
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    decimal.Decimal: decimal.Decimal,
    pathlib.Path: pathlib.Path,
    uuid.UUID: uuid.UUID,
}
_SEQUENCES: dict[Any, type] = {kind: kind for kind in (list, tuple, set, frozenset)} | {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Iterable: list,
    abc.Collection: list,
    abc.Set: frozenset,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_UNIONS = (typing.Union, types.UnionType)


def converter(
    function: Callable[..., Any], *, batched: bool = False
) -> Callable[[tuple[Any, ...], dict[str, Any]], Arguments] | None:
    """Give a function that converts a call's arguments, or None if `function` declares nothing to convert.

    It raises a TypeError that names the place of a bad value. With `batched`, each parameter declares
    list[T] and the caller sends one T.
    """
    try:
        parameters = list(signature_of(function).parameters.values())
    except (TypeError, ValueError):
        return None
    shapes = {}
    for parameter in parameters:
        shape = _resolve(parameter.annotation, inspect.unwrap(getattr(function, "func", function)))
        if batched and typing.get_origin(shape) in _SEQUENCES:
            shape = next(iter(typing.get_args(shape)), Any)
        if _needs_converting(shape):
            shapes[parameter.name] = shape | None if parameter.default is None else shape
    if not shapes:
        return None
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
    options = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), "")

    def convert(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        try:
            fixed = [
                _convert(shapes.get(name, Any), arg, name)
                for name, arg in zip(positional, args, strict=False)
            ]
            more = [
                _convert(shapes.get(rest, Any), arg, f"{rest}[{i}]")
                for i, arg in enumerate(args[len(fixed) :])
            ]
            return (*fixed, *more), {
                key: _convert(shapes.get(key if key in named else options, Any), arg, key)
                for key, arg in kwargs.items()
            }
        except RecursionError:
            raise TypeError("The arguments are nested too deeply") from None

    return convert


def _resolve(annotation: Any, owner: Any) -> Any:
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    # A plain dict, filled beforehand: from Python 3.14, typing copies it.
    names = {name: _meaning(name, owner) for name in re.findall(r"\w+", repr(annotation))}
    while True:
        try:
            return typing.get_type_hints(holder, {}, names)["value"]
        except NameError as error:  # An alias brings names of its own.
            if error.name is None or error.name in names:
                return Any
            names[error.name] = _meaning(error.name, owner)
        except Exception:  # An annotation is the user's code, and need not be a type at all.
            return Any


def _meaning(name: str, owner: Any) -> Any:
    """What a name in an annotation of `owner` means. One that exists only for type checkers means Any."""
    if isinstance(owner, type) and name == owner.__name__:
        return owner
    module = getattr(owner, "__module__", None) or ""
    nesting = getattr(owner, "__qualname__", "").split(".")
    for length in range(len(nesting), -1, -1):
        if cls := classes.find(module, ".".join([*nesting[:length], name])):
            return cls
    own = getattr(owner, "__globals__", None) or getattr(sys.modules.get(module), "__dict__", {})
    return next((scope[name] for scope in (own, vars(builtins), vars(typing)) if name in scope), Any)


def _needs_converting(shape: Any) -> bool:
    shape = _unalias(shape)
    kind = typing.get_origin(shape) or shape
    if isinstance(kind, type) and (
        kind in _PARSERS or issubclass(kind, enum.Enum) or classes.is_model(kind) or _has_fields(kind)
    ):
        return True
    containers = (*_SEQUENCES, *_MAPPINGS, *_UNIONS)
    return kind in containers and any(map(_needs_converting, typing.get_args(shape)))


def _unalias(shape: Any) -> Any:
    return _unalias(shape.__supertype__) if isinstance(shape, typing.NewType) else shape


def _has_fields(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or classes.is_named_tuple(kind)


def _convert(shape: Any, value: Any, place: str) -> Any:
    shape = _unalias(shape)
    kind, parameters = typing.get_origin(shape) or shape, typing.get_args(shape)
    if kind in _UNIONS:
        return _convert_either(parameters, value, place)
    if kind is typing.Literal:
        return _choose({choice: getattr(choice, "value", choice) for choice in parameters}, value, place)
    if kind is Any or not isinstance(kind, type):
        return value
    if kind in _SEQUENCES:
        return _convert_items(_SEQUENCES[kind], parameters, value, place)
    if kind in _MAPPINGS:
        keys, values = parameters or (Any, Any)
        return {
            _convert_key(keys, key, place): _convert(values, held, f"{place}[{key!r}]")
            for key, held in _expect(dict, value, place).items()
        }
    if kind in (str, int, float, bool, types.NoneType):
        if kind is float and type(value) is int:
            return _call(float, place, value)
        return _expect(kind, value, place)
    return value if type(value) is kind else _convert_object(kind, value, place)


def _convert_object(kind: Any, value: Any, place: str) -> Any:
    if issubclass(kind, enum.Flag) and type(value) is int:
        return _call(kind, place, value)
    if issubclass(kind, enum.Enum):
        return _choose({member: member.value for member in kind}, value, place)
    if kind in _PARSERS:
        text = str(value) if kind is decimal.Decimal and type(value) in (int, float) else value
        return _call(_PARSERS[kind], f"{place} is not a valid {kind.__name__}", _expect(str, text, place))
    if classes.is_model(kind):
        return _convert_model(kind, value, place)
    return _convert_fields(kind, value, place) if _has_fields(kind) else value


def _convert_either(choices: tuple[Any, ...], value: Any, place: str) -> Any:
    if type(value) in choices:
        return value
    faults = []
    for choice in choices:
        if choice is not types.NoneType:
            try:
                return _convert(choice, value, place)
            except TypeError as fault:
                faults.append(str(fault))
    raise TypeError("; or ".join(faults)[:2000])


def _convert_items(kind: type, parameters: tuple[Any, ...], value: Any, place: str) -> Any:
    items = _expect(list, value, place)
    if kind is not tuple or not parameters or parameters[-1] is ...:
        parameters = (parameters[:1] or (Any,)) * len(items)
    if len(items) != len(parameters):
        raise TypeError(f"{place} must have {len(parameters)} items, not {len(items)}")
    return _call(
        kind, place, [_convert(parameters[i], item, f"{place}[{i}]") for i, item in enumerate(items)]
    )


def _convert_key(shape: Any, key: str, place: str) -> Any:
    """JSON writes every key as a string, so a number is tried as both."""
    try:
        return _convert(shape, key, f"a key of {place}")
    except TypeError as fault:
        try:
            return _convert(shape, json.loads(key), place)
        except (TypeError, ValueError):
            raise fault from None


def _convert_model(kind: Any, value: Any, place: str) -> Any:
    import pydantic

    try:
        # As JSON, since a strict model takes a date or a tuple in JSON's form only from JSON.
        return kind.model_validate_json(json.dumps(value))
    except pydantic.ValidationError as error:
        faults = [
            place
            + "".join(f"[{s}]" if type(s) is int else f".{s}" for s in fault["loc"])
            + f": {fault['msg']}"
            for fault in error.errors()[:10]
        ]
        raise TypeError("; ".join(faults)) from None


def _convert_fields(kind: Any, value: Any, place: str) -> Any:
    shapes, required, derived = _describe(kind)
    if classes.is_named_tuple(kind) and type(value) is list and len(value) <= len(shapes):
        value = dict(zip(shapes, value, strict=False))
    given = _expect(dict, value, place)
    for name in given.keys() - shapes.keys() - derived:
        raise TypeError(
            f"{place} has the unknown field {name!r:.80}; {kind.__name__} has {', '.join(shapes)}"
        )
    if missing := [name for name in required if name not in given]:
        raise TypeError(f"{place} lacks the field {missing[0]!r}")
    fields = {
        name: _convert(shapes[name], given[name], f"{place}.{name}") for name in shapes if name in given
    }
    return _call(lambda: kind(**fields), place)


@functools.lru_cache(maxsize=1024)
def _describe(kind: Any) -> tuple[dict[str, Any], list[str], set[str]]:
    """A constructor's parameters, those that it needs, and the fields that it fills in by itself."""
    annotations = {
        name: _resolve(annotation, base)
        for base in reversed(kind.__mro__)
        for name, annotation in annotations_of(base).items()
    }
    parameters = [
        p for p in signature_of(kind).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    shapes = {p.name: annotations.get(p.name, Any) for p in parameters}
    shapes |= {p.name: typing.Union[shapes[p.name], None] for p in parameters if p.default is None}  # noqa: UP007
    return shapes, [p.name for p in parameters if p.default is p.empty], annotations.keys() - shapes.keys()


def _choose(choices: dict[Any, Any], value: Any, place: str) -> Any:
    for choice, written in choices.items():
        if written == value and isinstance(written, bool) == isinstance(value, bool):
            return choice
    raise TypeError(f"{place} must be one of {', '.join(map(repr, choices.values()))}, not {value!r:.80}")


def _expect(kind: type, value: Any, place: str) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{place} must be {kind.__name__}, not {type(value).__name__}")
    return value


def _call(build: Callable[..., Any], place: str, *args: Any) -> Any:
    try:
        return build(*args)
    except (ArithmeticError, AssertionError, TypeError, ValueError) as error:
        raise TypeError(f"{place}: {error}") from None
