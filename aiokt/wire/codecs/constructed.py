"""Value types that their constructor makes again from a few arguments, such as URLs and IP addresses.

Only the kinds listed here are constructed, so a sender cannot have the receiver call any other class.
"""

import re
import sys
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
    "datetime.timezone": lambda value: list(value.__getinitargs__()),
    "zoneinfo.ZoneInfo": lambda value: [value.key],
    "pandas.Timedelta": lambda value: [value.to_timedelta64()],
    "pandas.Timestamp": lambda value: [value.to_datetime64(), value.tzinfo],
    "torch.Size": lambda value: [list(value)],
    "torch.device": _text,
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
# By the name of their type: the library, and their names there. None stands for all.
_CONSTANTS = {"NAType": ("pandas", ["NA"]), "NaTType": ("pandas", ["NaT"]), "dtype": ("torch", None)}


def split(value: Any) -> list[Any] | None:
    """The arguments that make an equal value, or None if there are none."""
    cls = type(value)
    if constants := _constants(cls):
        return next(([name] for name, constant in constants.items() if constant is value), None)
    if (arguments_of := _listed(cls)) is None:
        return None
    arguments = arguments_of(value)
    try:
        return arguments if _construct(cls, arguments) == value else None
    except (TypeError, ValueError):  # A subclass's constructor may take others.
        return None


def build(module: str, qualname: str, arguments: list[Any]) -> Any:
    cls = classes.find(module, qualname)
    if cls is not None and (constants := _constants(cls)):
        return constants[arguments[0]]
    if cls is None or _listed(cls) is None:
        raise SerializationError(
            f"Cannot decode {module}.{qualname}: the receiver has imported no such value type. "
            'Import it on both sides, send plain data, or use serialization="pickle".'
        )
    return _construct(cls, list.copy(arguments))


def _constants(cls: type) -> dict[str, Any]:
    """The values of a type that has only a few, each of which its library holds under a name."""
    library, names = _CONSTANTS.get(cls.__name__, ("", ()))
    held = getattr(sys.modules.get(library), "__dict__", {})
    return {name: held[name] for name in names or list(held) if type(held.get(name)) is cls}


def _listed(cls: type) -> Callable[[Any], list[Any]] | None:
    return next((how for name, how in _ARGUMENTS.items() if classes.derives(cls, *name.rsplit(".", 1))), None)


def _construct(cls: Any, arguments: list[Any]) -> Any:
    if cls is re.Pattern:
        return re.compile(*arguments)
    if classes.derives(cls, "pandas", "Timestamp"):
        instant, zone = arguments
        return cls(instant) if zone is None else cls(instant, tz="UTC").tz_convert(zone)
    return cls(*arguments)
