"""The JSON codec. It writes what any HTTP client can read, so richer types arrive as plain ones."""

import dataclasses
import datetime
import enum
import json
import math
import pathlib
from typing import Any

from aiokt.wire import hooks
from aiokt.wire.codecs import classes
from aiokt.wire.codecs.lowering import ATOMS, Lowering, Refusal, refused, unsupported
from aiokt.wire.codecs.parts import Incoming, Payload, undecodable

_HANDLE_KEY = "__aiokt_handle__"
_NATIVE = (str, int, float)

_loads = json.JSONDecoder().decode
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class _Writer(Lowering):
    codec = "json"
    way_out = 'Convert it to plain data, or use serialization="msgpack" or "pickle".'

    def other(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if hasattr(kind, "__aiokt_state__"):
            return {_HANDLE_KEY: self.fields(value.__aiokt_state__(), depth)}
        if isinstance(value, enum.Enum):
            return self.lower(value.value, depth + 1)
        if isinstance(value, float) and not math.isfinite(value):
            raise Refusal(f"JSON has no {value}")
        if isinstance(value, _NATIVE):
            return value
        if isinstance(value, list | tuple):
            return self.items(value, depth)
        if isinstance(value, dict):
            return self.entries({self._key(key, depth): held for key, held in value.items()}, depth)
        if dataclasses.is_dataclass(kind):
            return self.fields(
                {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}, depth
            )
        if classes.is_model(kind):
            return self.lower(value.model_dump(mode="json", by_alias=True), depth)
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, pathlib.PurePath) or _derives(kind, "uuid.UUID", "decimal.Decimal"):
            return str(value)
        if _derives(kind, "numpy.ndarray", "numpy.generic", "torch.Tensor"):
            plain = value.tolist()
            if type(plain) is not kind:  # A long double has no Python form.
                return self.lower(plain, depth)
        raise unsupported(value)

    def _key(self, key: Any, depth: int) -> Any:
        lowered = self.lower(key, depth + 1)
        if isinstance(lowered, list | dict):
            raise Refusal(f"it has a key of type {type(key).__name__}")
        return lowered


class _FloatChecker(_Writer):
    """Looks at every float too, to say where the one is that JSON lacks."""

    atoms = ATOMS - {float}


_writer = _Writer()


def encode(value: Any, root: str | None, inline: bool) -> bytes:
    lowered = _writer.run(value, root)
    try:
        return _dumps(lowered).encode()
    except (ValueError, RecursionError) as error:
        _FloatChecker().run(value, root)
        raise refused(root or "the call", "json", str(error), _writer.way_out) from None


def decode(payload: Payload) -> Any:
    try:
        document = payload if type(payload) is bytes else Incoming(payload).document
        encoding = "utf-8" if document[:2] == b'{"' else json.detect_encoding(bytes(document[:4]))
        text = str(document, encoding, "surrogatepass")
        return json.loads(text, object_hook=_read_handle) if _HANDLE_KEY in text else _loads(text)
    except Exception as error:
        raise undecodable("json", error) from None


def _read_handle(mapping: dict[str, Any]) -> Any:
    return hooks.load_handle(mapping[_HANDLE_KEY]) if mapping.keys() == {_HANDLE_KEY} else mapping


def _derives(kind: type, *names: str) -> bool:
    return any(classes.derives(kind, *name.split(".")) for name in names)
