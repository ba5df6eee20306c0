"""The headers by which an HTTP call or a web request sets call options."""

import re

from aiokt.wire.calls.priority import checked_priority
from aiokt.wire.errors import ProtocolError
from aiokt.wire.protocol.frames import Options

OPTION_HEADERS = {
    b"x-aiokt-affinity": "affinity",
    b"x-aiokt-model-id": "model_id",
    b"x-aiokt-priority": "priority",
    b"traceparent": "trace",
}
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]+")


def set_option(options: Options, header: bytes, value: bytes) -> None:
    name, text = OPTION_HEADERS[header], value[:500].decode("latin-1")
    options[name] = _priority(text.strip()) if name == "priority" else text


def _priority(text: str) -> int:
    try:
        return checked_priority("X-Aiokt-Priority", int(text) if _WHOLE_NUMBER.fullmatch(text) else text)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
