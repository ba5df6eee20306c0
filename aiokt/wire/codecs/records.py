"""Dataclasses, enums, named tuples and pydantic models, rebuilt as the receiver's own classes.

Constructors and validators ran at the sender and do not run again, but for `model_fields`. A field that
only the receiver's version of a class has gets its default.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

from aiokt.wire.codecs import classes, model_fields
from aiokt.wire.errors import SerializationError


def dataclass_state(value: Any) -> dict[str, Any]:
    cls: type = type(value)
    state = {name: getattr(value, name) for name in _field_names(cls) if hasattr(value, name)}
    for name, held in getattr(value, "__dict__", {}).items():
        if name not in state and not _is_derived(cls, name):
            state[name] = held
    return state


@functools.lru_cache(maxsize=1024)
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _is_derived(cls: type, name: str) -> bool:
    return name.startswith("__") or isinstance(getattr(cls, name, None), functools.cached_property)


def own_items(value: dict[Any, Any], state: dict[str, Any]) -> dict[Any, Any]:
    """Of a dataclass that is a dict too, as transformers' outputs are: the items that mirror no field."""
    return {key: held for key, held in value.items() if key not in state or state[key] is not held}


def build_dataclass(
    module: str,
    qualname: str,
    state: dict[str, Any],
    keys: list[Any] | None = None,
    items: dict[Any, Any] | None = None,
) -> Any:
    cls = _find(module, qualname, "dataclass", dataclasses.is_dataclass)
    if keys is None:
        value = classes.bare_exception(cls, ()) if issubclass(cls, BaseException) else object.__new__(cls)
    else:
        base: Any = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
        value, held = base.__new__(cls), state | (items or {})
        for key in list.copy(keys):
            base.__setitem__(value, key, held[key])
    for field in dataclasses.fields(cls):
        if field.name in state:
            object.__setattr__(value, field.name, state.pop(field.name))
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
        elif field.init:
            raise _differs(qualname, f"has no field {field.name!r}")
    if state and not hasattr(value, "__dict__"):
        raise _differs(qualname, f"has the unknown field {next(iter(state))!r}")
    if state:
        vars(value).update(state.items())
    return value


def enum_key(member: enum.Enum) -> Any:
    """A member goes by name, since its value may be anything. A mix of flags has only a number."""
    return member.value if isinstance(member, enum.Flag) else member.name


def build_enum(module: str, qualname: str, key: str | int) -> Any:
    cls = _find(module, qualname, "enum", lambda cls: issubclass(cls, enum.Enum))
    if issubclass(cls, enum.Flag):
        return cls(key)
    if key not in cls.__members__:
        raise _differs(qualname, f"has the unknown member {key!r}")
    return cls[key]


def build_named_tuple(module: str, qualname: str, state: dict[str, Any]) -> Any:
    cls = _find(module, qualname, "named tuple", classes.is_named_tuple)
    state = getattr(cls, "_field_defaults", {}) | state
    if state.keys() != set(cls._fields):
        raise _differs(qualname, f"has the fields {', '.join(state)}")
    return tuple.__new__(cls, [state[name] for name in cls._fields])


def model_name(cls: Any) -> tuple[str, str]:
    """A generic model such as Page[Item] has no name of its own to be found by, so it falls back on Page."""
    name = classes.name_of(cls)
    origin = cls.__pydantic_generic_metadata__["origin"]
    return (classes.name_of(origin)[0], name[1]) if origin else name


def model_states(model: Any) -> tuple[dict[str, Any], ...]:
    fields = {name: held for name, held in vars(model).items() if not _is_derived(type(model), name)}
    return fields, model.__pydantic_extra__ or {}, getattr(model, "__pydantic_private__", None) or {}


def build_model(
    module: str,
    qualname: str,
    given: list[str],
    fields: dict[str, Any],
    extra: dict[str, Any],
    private: dict[str, Any],
    serialized: list[str] | None = None,
) -> Any:
    origin, generic, _ = qualname.partition("[")
    cls = _find(module, origin, "pydantic model", classes.is_model)
    if generic:
        cls = next((known for known in cls.__subclasses__() if known.__qualname__ == qualname), cls)
    for name, field in cls.model_fields.items():
        if name not in fields:
            if field.is_required():
                raise _differs(qualname, f"has no field {name!r}")
            fields[name] = field.get_default(call_default_factory=True)
    model = cls.__new__(cls)
    model.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_fields_set__": set(list.copy(given)),
            "__pydantic_extra__": extra if extra or cls.model_config.get("extra") == "allow" else None,
            "__pydantic_private__": private if cls.__private_attributes__ else None,
        }
    )
    for name in list.copy(serialized or []):
        fields[name] = model_fields.validate(model, name, fields[name])
    return model


def _find(module: str, qualname: str, kind: str, is_kind: Callable[[type], bool]) -> Any:
    cls = classes.find(module, qualname)
    if cls is None or not is_kind(cls):
        raise SerializationError(
            f"Cannot decode {module}.{qualname}: the receiver has imported no such {kind}. "
            'Import it on both sides, send plain data, or use serialization="pickle".'
        )
    return cls


def _differs(qualname: str, fault: str) -> SerializationError:
    return SerializationError(
        f"Cannot decode {qualname}: the sender's version of it {fault}. Deploy again to make them match."
    )
