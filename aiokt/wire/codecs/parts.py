"""Payloads: a document, and the big buffers that travel beside it uncopied."""

from aiokt.wire.errors import SerializationError

Buffer = bytes | memoryview
Payload = bytes | list[Buffer]

BIG_BYTES = 64 * 1024
MAX_PARTS = 16384  # The document is one of them.


class Outgoing:
    """Collects the big buffers of one value."""

    def __init__(self) -> None:
        self._views: list[Buffer] = []
        self._offered = 0

    def add(self, view: memoryview) -> int | None:
        """Take a flat view, and give the number of its part, or None if it has to go in the document."""
        self._offered += 1
        if self._offered == MAX_PARTS:  # So a value holds as many buffers as a payload has parts.
            return None
        # Read-only, so that a receiver in this same process copies it instead of sharing it.
        self._views.append(view.toreadonly())
        return len(self._views)

    def payload(self, document: bytes) -> Payload:
        return [document, *self._views] if self._views else document


class Incoming:
    """Hands out each part of a payload once, so that a short document cannot ask for endless copies."""

    def __init__(self, payload: Payload) -> None:
        self._parts = dict(enumerate(payload)) if isinstance(payload, list) else {0: payload}
        self.document = self.take(0)

    def take(self, number: int) -> Buffer:
        if number not in self._parts:
            raise SerializationError("Cannot decode the value: one of its parts is missing.")
        return self._parts.pop(number)


def size_of(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes) else sum(map(len, payload))


def flat(view: memoryview) -> memoryview:
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def writable(buffer: Buffer | bytearray) -> memoryview:
    view = memoryview(buffer)
    return memoryview(bytearray(view)) if view.readonly else view


def undecodable(codec: str, error: Exception) -> SerializationError:
    if isinstance(error, SerializationError):
        return error
    too_deep = isinstance(error, RecursionError) or type(error).__name__ == "StackError"
    reason = "it is nested too deeply" if too_deep else f"{type(error).__name__}: {error!s:.500}"
    return SerializationError(f"Cannot decode the value as {codec}: {reason}")
