"""Value types that their constructor makes again from a few arguments, such as URLs and IP addresses.

Only the kinds listed here are constructed, so a sender cannot have the receiver call any other class.
"""

import re
from collections.abc import Callable
from typing import Any

from aiokt.wire.codecs import classes
from aiokt.wire.errors import SerializationError


def _text(value: Any) -> list[Any]:
    return [str(value)]


def _secret(value: Any) -> list[Any]:
    return [value.get_secret_value()]


_ARGUMENTS: dict[str, Callable[[Any], list[Any]]] = {
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "ipaddress.IPv4Address": _text,  # An interface is a kind of address.
    "ipaddress.IPv6Address": _text,
    "ipaddress.IPv4Network": _text,
    "ipaddress.IPv6Network": _text,
    "re.Pattern": lambda value: [value.pattern, value.flags],
    "zoneinfo.ZoneInfo": lambda value: [value.key],
    "pydantic_core.Url": _text,
    "pydantic_core.MultiHostUrl": _text,
    "pydantic.networks.AnyUrl": _text,
    "pydantic.networks._BaseMultiHostUrl": _text,
    "pydantic.networks.NameEmail": lambda value: [value.name, value.email],
    "pydantic.types.ByteSize": lambda value: [int(value)],
    "pydantic.types.Secret": _secret,
    "pydantic.types.SecretBytes": _secret,
    "pydantic.types.SecretStr": _secret,
}


def split(value: Any) -> list[Any] | None:
    """The arguments that make an equal value, or None if there are none."""
    cls = type(value)
    if (arguments_of := _listed(cls)) is None:
        return None
    arguments = arguments_of(value)
    try:
        return arguments if _construct(cls, arguments) == value else None
    except (TypeError, ValueError):  # A subclass's constructor may take others.
        return None


def build(module: str, qualname: str, arguments: list[Any]) -> Any:
    cls = classes.find(module, qualname)
    if cls is None or _listed(cls) is None:
        raise SerializationError(
            f"Cannot decode {module}.{qualname}: the receiver has imported no such value type. "
            'Import it on both sides, send plain data, or use serialization="pickle".'
        )
    return _construct(cls, list.copy(arguments))


def _listed(cls: type) -> Callable[[Any], list[Any]] | None:
    return next((how for name, how in _ARGUMENTS.items() if classes.derives(cls, *name.rsplit(".", 1))), None)


def _construct(cls: type, arguments: list[Any]) -> Any:
    return re.compile(*arguments) if cls is re.Pattern else cls(*arguments)
