"""From options as users write them to the one form that a spec holds. Errors name the option, `what`."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from aiokt.wire.schema.rules import check_amount, require

Duration = float | str
Scalars = Mapping[str, str | float | os.PathLike[str]]

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}
_SPAN = r"(\d+(?:\.\d+)?)(ms|[smhd]|$)"


def seconds(value: object, what: str) -> float:
    """A number of seconds, a `timedelta`, or text such as "90s" or "1h30m"."""
    if isinstance(value, str) and re.fullmatch(f"(?:{_SPAN})+", spans := value.strip().lower(), re.ASCII):
        return float(sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, spans)))
    number = value.total_seconds() if hasattr(value, "total_seconds") else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise ValueError(f"{what} must be a duration such as 90, '90s', '10m' or '1h30m', not {value!r:.100}")
    check_amount(number, what, zero=True)
    return float(number)


def cores(value: object, what: str) -> str:
    return _quantity(value, what, "")


def size(value: object, what: str) -> str:
    """A bare number counts GiB."""
    return _quantity(value, what, "Gi")


def _quantity(value: object, what: str, unit: str) -> str:
    if isinstance(value, str):
        return value.strip()
    check_amount(value, what)
    return f"{Decimal(str(value)).normalize():f}{unit}"


def gpus(value: object, what: str) -> float:
    """A whole number of GPUs, or a fraction of one."""
    is_numeral = isinstance(value, str) and re.fullmatch(r"\d*\.?\d+", value.strip(), re.ASCII)
    check_amount(number := float(str(value)) if is_numeral else value, what, zero=True)
    amount = float(str(number))
    require(amount < 1 or amount.is_integer(), f"{what} must be whole, or a fraction below 1, not {value!r}")
    return int(amount) if amount.is_integer() else amount


def flag(value: object, what: str) -> bool:
    require(isinstance(value, bool), f"{what} must be True or False, not {value!r:.100}")
    return bool(value)


def text(value: object, what: str) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str):
        raise ValueError(f"{what} must be text, not {type(value).__name__}")
    return value


def listed(value: object) -> list[Any]:
    """One item stands for a list of itself."""
    is_one = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)  # type: ignore[call-overload]


def texts(value: object, what: str) -> list[str]:
    return [text(item, f"each of {what}") for item in listed(value)]


def mapping(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be a dict, not {type(value).__name__}")
    return {text(key, f"a key of {what}"): copy.deepcopy(item) for key, item in value.items()}


def mappings(value: object, what: str) -> list[dict[str, Any]]:
    return [mapping(item, f"each of {what}") for item in listed(value)]


def scalars(value: object, what: str) -> dict[str, str]:
    """Numbers and paths become text, as labels and variables must be."""
    return {
        key: str(item) if isinstance(item, int | float) else text(item, f"{what}[{key!r}]")
        for key, item in mapping(value, what).items()
    }
