"""Dataclasses to plain data and back, checking every field against its annotation."""

import dataclasses
import difflib
import functools
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def dump(value: Any) -> Any:
    """Give `value` as data that JSON or msgpack can hold.

    Fields at their default are left out, so adding a field changes no stored record and no hash.
    It follows that a released default must never change.
    """
    if dataclasses.is_dataclass(value):
        return {
            field.name: dump(held)
            for field in dataclasses.fields(value)
            if (held := getattr(value, field.name)) != _default(field)
        }
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    return value


def load(shape: type[T], data: Any, *, strict: bool = True) -> T:
    """Build a `shape` from `data`, or raise a ValueError that names the bad place.

    With `strict=False`, fields that only a later release knows are passed over.
    """
    return typing.cast(T, _load(shape, data, getattr(shape, "__name__", "value"), strict))


def _load(shape: Any, data: Any, place: str, strict: bool) -> Any:
    origin, parameters = typing.get_origin(shape), typing.get_args(shape)
    if shape is Any or type(data) is shape:
        return data
    if shape is float and type(data) is int:
        try:
            return float(data)
        except OverflowError:
            raise ValueError(f"{place} is too large") from None
    if origin is Literal:
        if data in parameters:
            return data
        raise ValueError(f"{place} must be one of {', '.join(map(repr, parameters))}, not {data!r}")
    if origin in (types.UnionType, typing.Union):
        return _load_either(parameters, data, place, strict)
    if origin in (list, tuple) and isinstance(data, list | tuple):
        return origin(_load(parameters[0], item, f"{place}[{i}]", strict) for i, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        keys, values = parameters
        return {
            _load(keys, key, f"a key of {place}", strict): _load(values, item, f"{place}[{key!r}]", strict)
            for key, item in data.items()
        }
    if isinstance(shape, type) and dataclasses.is_dataclass(shape) and isinstance(data, dict):
        return _load_fields(shape, data, place, strict)
    raise ValueError(f"{place} must be {(origin or shape).__name__}, not {type(data).__name__}")


def _load_either(choices: tuple[Any, ...], data: Any, place: str, strict: bool) -> Any:
    if data is None and types.NoneType in choices:
        return None
    *others, last = (choice for choice in choices if choice is not types.NoneType)
    for choice in others:
        try:
            return _load(choice, data, place, strict)
        except ValueError:
            continue
    return _load(last, data, place, strict)


def _load_fields(shape: Any, data: dict[Any, Any], place: str, strict: bool) -> Any:
    annotations = _annotations(shape)
    for key in data.keys() - annotations.keys() if strict else ():
        nearest = difflib.get_close_matches(str(key), annotations, n=1)
        raise ValueError(f"{place} has no field {key!r}" + "".join(f"; did you mean {n!r}?" for n in nearest))
    for field in dataclasses.fields(shape):
        if field.name not in data and _default(field) is dataclasses.MISSING:
            raise ValueError(f"{place} lacks the field {field.name!r}")
    return shape(
        **{
            name: _load(annotation, data[name], f"{place}.{name}", strict)
            for name, annotation in annotations.items()
            if name in data
        }
    )


@functools.cache
def _annotations(shape: Any) -> dict[str, Any]:
    return typing.get_type_hints(shape)


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
