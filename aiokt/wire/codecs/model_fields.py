"""A pydantic model's field that msgpack cannot carry, by way of the model's own serializer and validator."""

import copy
from typing import Any


def serialize(model: Any, name: str) -> list[Any]:
    """The field as plain data, in a list. It is empty if that data would not give the same value back."""
    try:
        data = _dump(model, name)
        return [data] if _same(validate(model, name, data), vars(model)[name]) else []
    except Exception:  # Serializers and validators are the user's code.
        return []


def validate(model: Any, name: str, data: Any) -> Any:
    scratch = copy.copy(model)  # What a model's own validator does to other fields has been done once.
    type(model).__pydantic_validator__.validate_assignment(scratch, name, data, strict=False)
    return vars(scratch)[name]


def _dump(model: Any, name: str) -> Any:
    options = {"mode": "json", "by_alias": False, "round_trip": True, "warnings": False}
    if type(model).__pydantic_root_model__:
        return model.model_dump(**options)
    return model.model_dump(include={name}, **options)[name]


def _same(one: Any, other: Any) -> bool:
    """Like `==`, but it goes by the attributes of an object that does not define that."""
    kind = type(one)
    if one is other or kind is not type(other):
        return one is other
    if kind in (list, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if kind is dict:
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    has_own = any("__eq__" in vars(base) for base in kind.__mro__[:-1])
    return bool(one == other) if has_own else _same(vars(one), vars(other))
