"""Rules for single values in a spec. Each raises a ValueError that names the option, `what`."""

import math
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any

from aiokt.wire.errors import LimitExceeded
from aiokt.wire.schema.quantities import parse_quantity

MAX_SECRET_BYTES = 1_000_000
ACCESS_MODES = ("ReadWriteMany", "ReadWriteOnce", "ReadOnlyMany", "ReadWriteOncePod")

_DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_SUBDOMAIN = rf"(?=[^/]{{1,253}}(?:/|$)){_DNS_LABEL}(?:\.{_DNS_LABEL})*"
_LABEL_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DIGEST = re.compile(r"[0-9a-f]{64}")
_POD_VARIABLES = ("POD_NAME", "POD_NAMESPACE", "POD_IP", "KT_SERVICE_NAME")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _match(value: object, what: str, pattern: str, expected: str) -> None:
    matches = isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)
    require(matches, f"{what} must be {expected}, not {value!r:.100}")


def check_name(name: object, what: str) -> None:
    """A DNS label, which is also safe as a file's name."""
    _match(name, what, _DNS_LABEL, "up to 63 lower-case letters, digits and inner '-'")


def check_object_name(name: object, what: str) -> None:
    """The name of something that the cluster's administrator made, which may have dots."""
    _match(name, what, _SUBDOMAIN, "lower-case letters, digits and inner '-' or '.'")


def check_label_key(key: object, what: str) -> None:
    expected = "up to 63 letters, digits and inner '-', '_' or '.', perhaps after a domain and '/'"
    _match(key, what, rf"(?:{_SUBDOMAIN}/)?{_LABEL_WORD}", expected)


def check_label_value(value: object, what: str) -> None:
    _match(value, what, f"(?:{_LABEL_WORD})?", "up to 63 letters, digits and inner '-', '_' or '.'")


def check_variable(name: str, value: str, what: str) -> None:
    """Errors never show the value."""
    _match(name, f"a name in {what}", r"[A-Za-z_][\w.-]*", "letters, digits and '_', with no digit first")
    reserved = name in _POD_VARIABLES or name.startswith("AIOKT_POD_")
    require(not reserved, f"{what} cannot set {name}: aiokt sets it in every pod")
    require(is_text(value), f"{what}[{name!r}] must be UTF-8 text with no NUL")


def is_text(value: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", value)


def check_digest(digest: object) -> str:
    if not isinstance(digest, str) or not _DIGEST.fullmatch(digest):
        raise ValueError(f"{digest!r:.100} is not a digest: expected SHA-256 as 64 lower-case hex digits")
    return digest


def are_digests(values: Collection[Any]) -> bool:
    """For thousands at once."""
    if set(map(type, values)) != {str} or set(map(len, values)) != {64}:
        return False
    return not "".join(values).encode(errors="replace").translate(None, b"0123456789abcdef")


def check_choice(value: object, what: str, choices: Collection[object]) -> None:
    listed = ", ".join(map(repr, choices))
    require(value in tuple(choices), f"{what} must be one of {listed}, not {value!r:.100}")


def check_count(value: object, what: str, low: int, high: int) -> None:
    """None passes, as it does for the other amounts."""
    fits = value is None or (type(value) is int and low <= value <= high)
    require(fits, f"{what} must be a whole number from {low:,} to {high:,}, not {value!r:.100}")


def check_amount(value: object, what: str, *, zero: bool = False) -> None:
    if value is not None:
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
        expected = "zero or more" if zero else "above zero"
        require(is_number and (zero or value), f"{what} must be a number {expected}, not {value!r:.100}")


def check_traffic(value: object) -> None:
    fits = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 100
    require(fits, f"traffic must be a percentage from 0 to 100, such as 10, not {value!r:.100}")


def check_cores(text: str, what: str) -> None:
    fits = 0.001 <= _quantity(text, what) <= 10_000 and not text.endswith(("i", "k"))
    require(fits, f"{what} must be a number of cores such as 2, 0.5 or '500m', not {text!r}")


def check_size(text: str, what: str) -> None:
    size = _quantity(text, what)
    require(size >= 1e6, f"{what}={text!r} is only {size:g} bytes; write a size such as '512Mi' or '2Gi'")
    require(size < 2**63, f"{what}={text!r} is too large")


def _quantity(text: str, what: str) -> float:
    try:
        return parse_quantity(text)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def check_path(path: object, what: str, *, starts: tuple[str, ...] = ("/",)) -> None:
    """A path below one of `starts`, with no way back out of it."""
    fits = (
        isinstance(path, str)
        and path.isprintable()
        and path.startswith(starts)
        and ".." not in path.split("/")
        and posixpath.normpath(path).strip("/") not in ("", "~")
    )
    below = " or ".join(map(repr, starts))
    require(fits, f"{what} must be a path below {below} with no '..', not {path!r:.200}")


def check_secret(values: Mapping[str, bytes], mount_path: str | None) -> None:
    require(values, "a secret needs at least one value")
    if sum(len(key) + len(value) for key, value in values.items()) > MAX_SECRET_BYTES:
        raise LimitExceeded(
            f"a secret holds at most {MAX_SECRET_BYTES:,} bytes; put larger files on a Volume"
        )
    if mount_path is None:
        for key, value in values.items():
            check_variable(key, value.decode("utf-8", "surrogateescape"), "the secret's values")
        return
    check_path(mount_path, "mount_path", starts=("/", "~/"))
    for key in values:
        _match(
            key,
            "a secret file's name",
            r"(?!\.\.|\.$)[\w.-]{1,253}",
            "ASCII letters, digits, '-', '_' and '.'",
        )


def check_volume(size: str, mount_path: str, access_mode: str | None, storage_class: str | None) -> None:
    check_size(size, "size")
    check_path(mount_path, "mount_path")
    check_choice(access_mode, "access_mode", (*ACCESS_MODES, None))
    if storage_class is not None:
        check_object_name(storage_class, "storage_class")
