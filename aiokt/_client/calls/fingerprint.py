"""A digest of a job's arguments that is the same in every process, which their encoding is not.

It looks into plain data only. Other values count by their class, so a difference in digests is a real one.
"""

import hashlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

_VALUES_LIMIT = 20_000  # which also ends the walk of a value that holds itself


def fingerprint(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """None if they are too many or too deep to look into."""
    try:
        return _digest([args, kwargs], iter(range(_VALUES_LIMIT))).hex()
    except (StopIteration, RecursionError):
        return None


def _digest(value: Any, budget: Iterator[int]) -> bytes:
    next(budget)
    kind = type(value)
    name, content = kind.__name__, b""
    if kind in (list, tuple):
        name, content = "list", b"".join([_digest(item, budget) for item in value])
    elif kind in (dict, set, frozenset):
        content = b"".join(
            sorted([_digest(item, budget) for item in (value.items() if kind is dict else value)])
        )
    elif kind is bytes:
        content = value
    elif kind is int or (kind is float and value.is_integer()):
        name, content = "int", hex(int(value)).encode()
    elif kind in (str, float, bool) or isinstance(value, PurePath):
        content = str(value).encode(errors="surrogatepass")
    return hashlib.blake2b(name.encode() + b":" + content, digest_size=16).digest()
