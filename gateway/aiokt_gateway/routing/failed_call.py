"""What is told of a call that went wrong."""

from typing import NamedTuple

from aiokt.wire.calls.web import WebRequest, status_of
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import failure_text
from aiokt.wire.errors import ProtocolError
from aiokt.wire.protocol.frames import Frame
from aiokt.wire.schema.waits import job_wait


class FailedCall(NamedTuple):
    request_id: str
    method: str
    replica: str  # "" if it had none, or several
    is_job: bool  # whose id is the request id
    error: str  # "Class: message"
    traceback: str


def raised(call: Frame, replica: str, failure: bytes) -> FailedCall:
    _, _, _, method, request_id, options, _ = call
    is_job = "job" in options and options.get("wait") == job_wait(request_id)
    return FailedCall(request_id, method, replica, is_job, *failure_text(failure))


def answered_5xx(call: Frame, replica: str, response: bytes) -> FailedCall:
    """Without the query, which may hold a secret. What the app raised is in its log."""
    try:
        request = WebRequest(*plain.unpack(call[6]))
        asked = f"{request.method} {request.path.decode('latin-1')}"
    except (ProtocolError, TypeError, AttributeError):  # as of a call that an earlier gateway placed
        asked = "a request"
    return FailedCall(call[4], "", replica, False, f"HTTP {status_of(response)}: {asked}", "")
