"""Exceptions to bytes and back, without pickle.

A failure is a msgpack map. Its `args` and each of its `attributes` are msgpack documents of their own,
so that one which the receiver cannot decode costs only itself. An attribute that is an exception is a
failure of its own, under `held`.
"""

import contextlib
import functools
import json
import math
import traceback
import types
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack

from aiokt.wire.codecs import classes, packed, validation
from aiokt.wire.errors import ProtocolError, RemoteError, SerializationError
from aiokt.wire.hooks import MAIN_ALIAS

_FORMAT = 1
_TOTAL_BYTES = 160_000  # Names and keys come on top: at most about 40 KB.
_TRACEBACK_BYTES = 64_000
_VALUE_BYTES = 24_000
_NAME_BYTES = 253
_GROUP_MEMBERS = 100
_GROUP_DEPTH = 10
_HELD_DEPTH = 3  # It also ends a circle of exceptions that hold each other.
_BASES = 16

_OUR_PACKAGES = {"aiokt", "aiokt_pod", "importlib", "_frozen_importlib", "_frozen_importlib_external"}
_SHAPE = {"module": str, "type": str, "message": str, "status": int, "traceback": str, "attributes": dict}
_STATUSES: tuple[tuple[type[Exception] | types.UnionType, int], ...] = (
    (TypeError | AssertionError, 422),
    (ValueError, 400),
    (KeyError | FileNotFoundError, 404),
    (PermissionError, 403),
    (NotImplementedError, 501),
    (TimeoutError, 504),
)


class RemoteTraceback(Exception):
    """The `__cause__` of a remote exception, through which Python prints the remote frames."""


def pack_failure(error: BaseException, *, pod_name: str | None = None, with_traceback: bool = False) -> bytes:
    """Describe `error` in about 200 KB at most. Never raises."""
    try:
        record = _Describer(pod_name, with_traceback).describe(error, 0)
        record["bases"] = [kind_name(base) for base in type(error).__mro__[1:-2][-_BASES:]]
    except Exception:  # The user's class may override anything.
        stand_in = RemoteError(f"{type(error).__name__} was raised, and cannot be described")
        record = _Describer(pod_name, False).describe(stand_in, 0)
    return packed.pack({"format": _FORMAT, **record})


def unpack_failure(data: bytes) -> Exception:
    """Give the exception to raise for `data`. Never raises, imports nothing and runs no `__init__`."""
    try:
        return _rebuild(packed.unpack(data))
    except Exception:
        return _malformed()


def kind_name(kind: type) -> str:
    return ":".join(classes.name_of(kind))[:_NAME_BYTES]


def failure_is(data: bytes, kinds: Iterable[str]) -> bool:
    """Like `isinstance`, for a process that lacks the classes and has only each one's `kind_name`."""
    try:
        record = packed.unpack(data)
        return not {f"{record['module']}:{record['type']}", *record.get("bases", ())}.isdisjoint(kinds)
    except Exception:
        return False


def failure_number(data: bytes, kind: str, attribute: str) -> float | None:
    """An attribute that is a finite number and not negative, if the failure is of that kind and has one."""
    try:
        value = packed.decode_plain(packed.unpack(data)["attributes"][attribute])
        return float(value) if failure_is(data, [kind]) and 0 <= value < math.inf else None
    except Exception:
        return None


def failure_text(data: bytes) -> tuple[str, str]:
    """Its class and message, and its traceback, for a process that must not rebuild it. Never raises."""
    try:
        record = _checked(packed.unpack(data))
    except Exception:
        return failure_text(pack_failure(_malformed()))
    return f"{record['type']}: {record['message']}", record["traceback"]


def without_traceback(data: bytes, stand_in: str, messages: Mapping[str, str]) -> bytes:
    """Where there was one there is still some text, by which a client tells a target's error from ours.

    `messages` replace those of some classes, by their `kind_name`.
    """

    def strip(record: dict[str, Any]) -> None:
        record["traceback"] = record["traceback"] and stand_in
        if message := messages.get(f"{record['module']}:{record['type']}"):
            record.update(message=message, args=None)
        for inner in (*record.get("members", ()), *record.get("held", {}).values()):
            strip(inner)

    try:
        strip(record := packed.unpack(data))
        return packed.pack(record)
    except Exception:
        return pack_failure(_malformed())


def http_failure(data: bytes) -> tuple[int, bytes]:
    """Give the status code and the JSON body that tell an HTTP caller of the failure."""
    try:
        record = _checked(packed.unpack(data))
        body = {
            "error_type": record["type"].rpartition(".")[2],
            "message": record["message"],
            "traceback": record["traceback"],
            "pod_name": record.get("pod"),
            "state": _json_state(record["attributes"]),
        }
        return record["status"], json.dumps(body).encode()
    except Exception:
        return http_failure(pack_failure(_malformed()))


class _Describer:
    """Describes one exception, and the members of a group, out of one budget of bytes."""

    def __init__(self, pod_name: str | None, with_traceback: bool) -> None:
        self._pod_name = pod_name
        self._with_traceback = with_traceback
        self._bytes_left = _TOTAL_BYTES
        self._members_left = _GROUP_MEMBERS

    def describe(self, error: BaseException, depth: int) -> dict[str, Any]:
        attributes = _attributes(error)
        module, name = classes.name_of(type(error))
        if type(error) is RemoteError and error.error_module and error.error_type:
            module, name = attributes.pop("error_module"), attributes.pop("error_type")
            message = Exception.__str__(error)
        else:
            message = _message(error)
        pod = attributes.pop("pod_name", None)
        pod = pod if isinstance(pod, str) else self._pod_name
        record: dict[str, Any] = {
            "module": self._text(module, _NAME_BYTES, at_least=64),
            "type": self._text(name, _NAME_BYTES, at_least=64),
            "pod": pod and self._text(pod, _NAME_BYTES, at_least=64),
            "status": _status(error),
            "message": self._text(message, _VALUE_BYTES, at_least=64),
            "traceback": self._text(self._traceback(error), _TRACEBACK_BYTES >> 4 * depth),
            "args": self._value(list(error.args)),
            "attributes": {
                key: document
                for key, value in attributes.items()
                if (document := self._value(value, overhead=4 * len(key) + 8))
            },
        }
        if validation.is_validation_error(type(error)):
            record["validation"] = validation.describe(error, functools.partial(self._value, overhead=8))
        if isinstance(error, BaseExceptionGroup) and depth < _GROUP_DEPTH:
            members = error.exceptions[: self._members_left]
            self._members_left -= len(members)
            record["title"] = self._text(error.message, _VALUE_BYTES)
            record["members"] = [self.describe(member, depth + 1) for member in members]
        if depth < _HELD_DEPTH:
            record["held"] = {
                key: self.describe(value, depth + 1)
                for key, value in attributes.items()
                if isinstance(value, Exception) and key not in record["attributes"] and self._take_place(key)
            }
        return record

    def _take_place(self, key: str) -> bool:
        """A held exception counts as a member, and its name comes out of the bytes."""
        if self._members_left == 0 or self._bytes_left < 4 * len(key):
            return False
        self._members_left -= 1
        self._bytes_left -= 4 * len(key)
        return True

    def _traceback(self, error: BaseException) -> str:
        earlier = vars(error).get("remote_traceback")
        earlier = earlier if isinstance(earlier, str) else ""
        if not self._with_traceback:
            return earlier
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _OUR_PACKAGES:
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames, chain=not earlier)
        text = "".join(lines).replace(f"{MAIN_ALIAS}.", "")
        return f"{earlier}\nPassed on by {self._pod_name or 'a service'}:\n\n{text}" if earlier else text

    def _text(self, text: str, limit: int, at_least: int = 0) -> str:
        """Keep both ends of a text that is too long, since a traceback's point is at its end."""
        limit = max(min(limit, self._bytes_left), at_least)
        data = text.encode(errors="surrogatepass")
        self._bytes_left -= min(len(data), limit)
        if len(data) <= limit:
            return text
        half = limit // 2
        return (data[:half] + b" [...] " + data[-half:]).decode(errors="ignore") if half else ""

    def _value(self, value: object, overhead: int = 0) -> bytes | None:
        try:
            document = packed.encode(value, "value", False)
        except SerializationError:
            return None
        if isinstance(document, list) or len(document) + overhead > min(_VALUE_BYTES, self._bytes_left):
            return None
        self._bytes_left -= len(document) + overhead
        return document


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() failed>"


def _status(error: BaseException) -> int:
    status = getattr(error, "status_code", None)
    if isinstance(status, int) and 400 <= status <= 599:
        return int(status)
    return next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 500)


def _attributes(error: BaseException) -> dict[str, Any]:
    cls: type = type(error)
    found = {name: value for name in _slots(cls) if (value := getattr(error, name, None)) is not None}
    if isinstance(error, AttributeError):
        found.pop("obj", None)  # The whole object that lacked the attribute.
    found.update(vars(error))
    found.pop("remote_traceback", None)
    return found


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> tuple[str, ...]:
    """The attributes kept outside `__dict__`, such as an OSError's `errno`."""
    return tuple(
        name
        for base in cls.__mro__
        if base is not BaseExceptionGroup
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )


def _checked(record: dict[str, Any]) -> dict[str, Any]:
    if (
        not all(type(record[key]) is kind for key, kind in _SHAPE.items())
        or not 400 <= record["status"] < 600
    ):
        raise ValueError("not a failure")
    return record


def _malformed() -> Exception:
    return ProtocolError("The call failed, and the report of why is malformed.", status_code=502)


def _rebuild(record: dict[str, Any]) -> Exception:
    attributes: dict[str, Any] = {name: _rebuild(held) for name, held in record.get("held", {}).items()}
    for name, document in _checked(record)["attributes"].items():
        with contextlib.suppress(SerializationError):
            attributes[name] = packed.decode(document)
    error: Exception
    try:
        error = _as_own_class(record)
    except Exception:
        error = RemoteError(record["message"], status_code=record["status"])
        attributes.update(error_type=record["type"], error_module=record["module"])
    cls: type = type(error)
    for name in attributes.keys() & _slots(cls):
        with contextlib.suppress(AttributeError, TypeError):
            object.__setattr__(error, name, attributes.pop(name))
    vars(error).update(attributes, remote_traceback=record["traceback"], pod_name=record.get("pod"))
    _keep_printable(error, record["message"])
    if record["traceback"]:
        where = f"in {record['pod']}" if record.get("pod") else "in the service"
        # Not `error.__cause__ = ...`: the class may be a frozen dataclass.
        object.__setattr__(error, "__cause__", RemoteTraceback(f"{where}\n{record['traceback'].rstrip()}"))
    return error


def _as_own_class(record: dict[str, Any]) -> Any:
    cls: Any = classes.find(record["module"], record["type"])
    if cls is BaseExceptionGroup:
        cls = ExceptionGroup  # Each member arrives as an Exception.
    if not issubclass(cls, Exception) or issubclass(cls, StopIteration | StopAsyncIteration):
        raise TypeError("raising it would stop the caller")
    if issubclass(cls, BaseExceptionGroup):
        members = [_rebuild(member) for member in record["members"]]
        return classes.bare_exception(cls, (record["title"], members))
    if validation.is_validation_error(cls):
        error = validation.build(cls, record["validation"])
        if str(error) != record["message"]:  # An input could not travel, or the two pydantics differ.
            _move_to_subclass(error, record["message"])
        return error
    try:
        args = tuple(packed.decode(record["args"])) if record["args"] else (record["message"],)
    except SerializationError:
        args = (record["message"],)
    return classes.bare_exception(cls, args)


def _keep_printable(error: Exception, message: str) -> None:
    try:
        str(error)
    except Exception:  # It needs an attribute that could not travel.
        _move_to_subclass(error, message)


def _move_to_subclass(error: Exception, message: str) -> None:
    cls = type(error)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    body = {**names, "__slots__": (), "__str__": lambda _: message}
    with contextlib.suppress(Exception):
        object.__setattr__(error, "__class__", type(cls.__name__, (cls,), body))


def _json_state(attributes: dict[str, bytes]) -> dict[str, Any]:
    state = {}
    for name, document in attributes.items():
        with contextlib.suppress(TypeError, ValueError, RecursionError, msgpack.UnpackException):
            state[name] = json.loads(json.dumps(packed.decode_plain(document), allow_nan=False))
    return state
