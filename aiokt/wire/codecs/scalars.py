"""The standard library's small value types, as plain fields."""

import datetime as dt
import pathlib
import sys
from typing import Any

from aiokt.wire.codecs import classes
from aiokt.wire.codecs.lowering import Refusal

_PATHS = {
    "native": pathlib.Path,
    "posix": pathlib.PurePosixPath,
    "windows": pathlib.PureWindowsPath,
}
_PATH_NAMES = {type(kind()): name for name, kind in _PATHS.items()}


def split(value: Any) -> tuple[Any, ...] | None:
    """Give the name of the value's tag and its fields, or None if it is not a scalar."""
    kind = type(value)
    if kind is dt.datetime:
        return "DATETIME", value.year, value.month, value.day, *_clock(value)
    if kind is dt.date:
        return "DATE", value.year, value.month, value.day
    if kind is dt.time:
        return "TIME", *_clock(value)
    if kind is dt.timedelta:
        return "TIMEDELTA", value.days, value.seconds, value.microseconds
    if kind is complex:
        return "COMPLEX", value.real, value.imag
    if kind is range:
        return "RANGE", value.start, value.stop, value.step
    if kind in _PATH_NAMES:
        return "PATH", _PATH_NAMES[kind], str(value)
    if kind is getattr(sys.modules.get("decimal"), "Decimal", None):
        return "DECIMAL", str(value)
    if classes.derives(kind, "uuid", "UUID"):  # Database drivers have subclasses of their own.
        return "UUID", value.bytes
    return None


def _clock(value: dt.datetime | dt.time) -> tuple[Any, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.fold, _zone(value)


def _zone(value: dt.datetime | dt.time) -> Any:
    """None, a key of the IANA database, or [microseconds east of UTC, name]."""
    zone: Any = value.tzinfo
    if zone is None:
        return None
    if classes.derives(type(zone), "zoneinfo", "ZoneInfo") and zone.key:
        return zone.key
    offset = value.utcoffset()
    if offset is None:
        raise Refusal("its time zone gives no offset", "Use zoneinfo.ZoneInfo or datetime.timezone.")
    name = value.tzname()
    return [
        offset // dt.timedelta(microseconds=1),
        None if name == dt.timezone(offset).tzname(None) else name,
    ]


def _build_zone(zone: Any) -> dt.tzinfo | None:
    if zone is None:
        return None
    if isinstance(zone, str):
        import zoneinfo

        return zoneinfo.ZoneInfo(zone)
    microseconds, name = zone
    offset = dt.timedelta(microseconds=microseconds)
    return dt.timezone(offset) if name is None else dt.timezone(offset, name)


def build_datetime(year: int, month: int, day: int, *clock: Any) -> dt.datetime:
    return dt.datetime.combine(dt.date(year, month, day), build_time(*clock))


def build_time(hour: int, minute: int, second: int, microsecond: int, fold: int, zone: Any) -> dt.time:
    return dt.time(hour, minute, second, microsecond, _build_zone(zone), fold=fold)


def build_path(kind: str, text: str) -> object:
    return _PATHS[kind](text)


def build_decimal(text: str) -> object:
    import decimal

    return decimal.Decimal(str(text))


def build_uuid(data: bytes) -> object:
    import uuid

    return uuid.UUID(bytes=data)
