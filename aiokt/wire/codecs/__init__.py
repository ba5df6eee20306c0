"""Values to bytes and back, as "msgpack", "json", "pickle" or "pickle+json".

A small value is `bytes`. One that holds big buffers is a list: the document, then read-only views of
the buffers. Every failure is a SerializationError.
"""

import importlib
from typing import Any, Protocol

from aiokt.wire.codecs.parts import Payload
from aiokt.wire.errors import SerializationError

__all__ = ["Payload", "decode", "decode_call", "encode", "encode_call"]

_MODULES = {"msgpack": "packed", "json": "text", "pickle": "pickled", "pickle+json": "pickled_text"}
# `workers` and `restart_procs` are for the gateway.
_CALL_KEYS = frozenset({"args", "kwargs", "workers", "restart_procs"})
_CALL_SHAPE = 'A call must look like {"args": [...], "kwargs": {...}}'


class _Codec(Protocol):
    def encode(self, value: Any, root: str | None, inline: bool) -> Payload:
        """`root` names the value in errors. It is None for a call, whose keys name themselves."""

    def decode(self, payload: Payload) -> Any: ...


class _Codecs(dict[str, _Codec]):
    """Imports each codec when it is first used."""

    def __missing__(self, name: str) -> _Codec:
        if name not in _MODULES:
            message = f"Serialization format {name!r} is unknown. Use 'msgpack', 'json' or 'pickle'."
            raise SerializationError(message, status_code=400)
        self[name] = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        return self[name]


_codecs = _Codecs()


def encode(value: Any, codec: str, *, root: str = "result", inline: bool = False) -> Payload:
    """Encode `value`, which errors call `root`. With `inline`, the payload is always one `bytes`."""
    return _codecs[codec].encode(value, root, inline)


def decode(payload: Payload, codec: str) -> Any:
    """Decode `payload`. Arrays take over its writable parts without a copy."""
    return _codecs[codec].decode(payload)


def encode_call(
    args: tuple[Any, ...] | list[Any], kwargs: dict[str, Any], codec: str, *, inline: bool = False
) -> Payload:
    try:
        return _codecs[codec].encode({"args": [*args], "kwargs": kwargs}, None, inline)
    except SerializationError as error:
        error.status_code = 400
        raise


def decode_call(payload: Payload, codec: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Decode what `encode_call` made, or the body of an HTTP call."""
    try:
        call = _codecs[codec].decode(payload) if payload else {}
    except SerializationError as error:
        error.status_code = 400
        raise
    if type(call) is not dict:
        raise _bad_call(f"it is {type(call).__name__}")
    if not _CALL_KEYS.issuperset(call):
        raise _bad_call(f"it has the key {next(key for key in call if key not in _CALL_KEYS)!r:.80}")
    args, kwargs = call.get("args"), call.get("kwargs")
    if type(args) is not list and type(args) is not tuple:
        if args is not None:
            raise _bad_call(f"its args is {type(args).__name__}")
        args = ()
    if type(kwargs) is not dict:
        if kwargs is not None:
            raise _bad_call(f"its kwargs is {type(kwargs).__name__}")
        kwargs = {}
    for key in kwargs:
        if not isinstance(key, str):
            raise _bad_call(f"a key of its kwargs is {type(key).__name__}")
    return tuple(args), kwargs


def _bad_call(fault: str) -> SerializationError:
    return SerializationError(f"{_CALL_SHAPE}, but {fault}.", status_code=400)
