"""kubetorch's form of pickle over HTTP: {"data": base64}. Its reader need not have aiokt."""

import base64
from typing import Any

import cloudpickle

from aiokt.wire.codecs import pickled, text
from aiokt.wire.codecs.parts import Payload
from aiokt.wire.errors import SerializationError


def encode(value: Any, root: str | None, inline: bool) -> bytes:
    pickled.send_script_by_value()
    try:
        return b'{"data":"%b"}' % base64.b64encode(cloudpickle.dumps(value))
    except Exception as error:
        raise pickled.unpicklable(value, root, error) from None


def decode(payload: Payload) -> Any:
    body = text.decode(payload)
    try:
        document = base64.b64decode(body["data"])
    except (KeyError, TypeError, ValueError):
        raise SerializationError('A pickled body must look like {"data": "<base64>"}.') from None
    return pickled.decode(document)
