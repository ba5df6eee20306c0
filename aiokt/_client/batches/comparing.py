"""Whether an input is the one that was stored, when their bytes differ.

Bytes vary from one process to the next: with the order of a set, of a dict that was filled from one, and with
pickle's notes of shared objects. So values are compared, and what cannot be told apart counts as the same.
"""

import hashlib
import types
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from aiokt.wire.codecs import arrays, classes

_EXACT = (str, bytes, int, bool, type(None))
_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType)
_DEPTH_LIMIT = 100


def is_same_input(stored: object, given: object) -> bool:
    return _essence(stored, ()) == _essence(given, ()) or _says_equal(stored, given)


def _says_equal(stored: object, given: object) -> bool:
    """A class may leave out of its equality what varies, such as a cache or the time when it was made."""
    try:
        return type(stored) is type(given) and (stored == given) is True
    except Exception:  # it is the user's own code, and arrays refuse too
        return False


def _essence(value: Any, within: tuple[int, ...]) -> Hashable:
    kind = type(value)
    if kind in _EXACT:
        return kind.__name__, value
    if kind in (float, complex):
        return repr(value)  # by which a NaN is itself
    if isinstance(value, _BY_NAME):
        return value.__qualname__
    if id(value) in within or len(within) >= _DEPTH_LIMIT:
        return "a circle"
    return kind.__qualname__, _contents(value, (*within, id(value)))


def _contents(value: Any, within: tuple[int, ...]) -> Hashable:
    def in_order(items: Any) -> Hashable:
        return tuple(_essence(item, within) for item in items)

    def in_any_order(items: Any) -> Hashable:
        return frozenset(Counter(_essence(item, within) for item in items).items())

    kind = type(value)
    if kind in (list, tuple):
        return in_order(value)
    if isinstance(value, set | frozenset):
        return in_any_order(value)
    if isinstance(value, Mapping):
        return in_any_order(value.items())
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if hasattr(kind, "__aiokt_state__"):  # a handle or a ref, whose state also tells where it has been
        return in_order(map(value.__aiokt_state__().get, ("name", "method", "hash")))
    try:
        if arrays.is_array(kind) and not value.dtype.hasobject and not value.dtype.fields:
            return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
        if arrays.is_array(kind) or classes.derives(kind, "torch", "Tensor"):
            return str(value.dtype), _essence(value.tolist(), within)
        reduced = value.__reduce_ex__(4)
    except Exception:  # whatever keeps it from being looked into
        return None
    if isinstance(reduced, str):
        return reduced
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return in_order([arguments, state]), in_order(items or ()), in_any_order(pairs or ())
