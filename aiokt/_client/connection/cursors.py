"""How far an operation's stream has been read, and so what to ask of the next gateway. No I/O."""

import os
from typing import Any

from aiokt.wire.errors import Error

_SOURCES_LIMIT = 10_000  # past it, those that have been silent for longest are forgotten


class Cursor:
    needs_resuming = False  # whether it needs arguments that a gateway of an earlier release refuses
    ends_with_service = False

    def __init__(self, operation: str, arguments: dict[str, Any]) -> None:
        self._operation = operation
        self._arguments = dict(arguments)

    def request(self, *, can_resume: bool) -> tuple[str, dict[str, Any]]:
        return self._operation, self._arguments

    def advance(self, item: Any) -> Any:
        """Gives what the reader is to see of `item`, or None."""
        raise NotImplementedError


class _WatchCursor(Cursor):
    def advance(self, item: Any) -> Any:
        self.ends_with_service = True
        return item


class _JobLogCursor(Cursor):
    def advance(self, item: Any) -> Any:
        self._arguments["after"] = item["after"]
        return item


class _SessionCursor(Cursor):
    def advance(self, item: Any) -> Any:
        self._arguments |= item
        return item


class _LogCursor(Cursor):
    """Each run of a pod is a source, which numbers its lines."""

    needs_resuming = True
    _position: dict[str, int] | None = None

    def request(self, *, can_resume: bool) -> tuple[str, dict[str, Any]]:
        if not can_resume and (newer := sorted(self._arguments.keys() & {"since", "request_id", "events"})):
            raise Error(
                f"this gateway is of an earlier release, whose logs have no {' or '.join(newer)}. "
                "`kt install` upgrades a cluster's. A local one is replaced after `kt local stop`"
            )
        resuming = {"resumable": True, "after": self._position} if can_resume else {}
        return self._operation, self._arguments | resuming

    def advance(self, item: Any) -> Any:
        if isinstance(item, list):  # a bare batch, from a gateway of an earlier release
            return {"lines": item}
        if "position" in item:
            self._position = item["position"]
            self.ends_with_service = self._operation == "logs"
            return None
        if self._position is not None and "lines" in item:
            for source, number in {line.get("source"): line.get("number") for line in item["lines"]}.items():
                self._position.pop(source, None)
                self._position[source] = number
            while len(self._position) > _SOURCES_LIMIT:
                del self._position[next(iter(self._position))]
        return item


class _DeployCursor(_LogCursor):
    def __init__(self, operation: str, arguments: dict[str, Any]) -> None:
        super().__init__(operation, arguments)
        self._id = os.urandom(12).hex()  # by which a gateway knows the revision that this has made

    def request(self, *, can_resume: bool) -> tuple[str, dict[str, Any]]:
        if self.ends_with_service:  # only its lines go on, and a service that is gone must stay so
            logs = {"name": self._arguments["name"], "follow": True, "resumable": True}
            return "logs", logs | {"after": self._position}
        resuming = {"id": self._id, "after": self._position} if can_resume else {}
        return self._operation, self._arguments | resuming

    def advance(self, item: Any) -> Any:
        self.ends_with_service |= "done" in item
        return super().advance(item)


_CURSORS: dict[str, type[Cursor]] = {
    "watch": _WatchCursor,
    "jobs.logs": _JobLogCursor,
    "sessions.hold": _SessionCursor,
    "logs": _LogCursor,
    **dict.fromkeys(("deploy", "rollback", "image.extend"), _DeployCursor),
}


def cursor_for(operation: str, arguments: dict[str, Any]) -> Cursor:
    return _CURSORS[operation](operation, arguments)
