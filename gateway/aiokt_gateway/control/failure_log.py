"""A service's failed calls: counted in groups here, and written one by one to a log of their own."""

import json
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from aiokt.wire.schema.status import REQUEST_ID_LIMIT
from aiokt_gateway.control.log_readers import Line
from aiokt_gateway.routing.failed_call import FailedCall

GROUPS = 25
_EXAMPLES = 5  # request ids, in a group
_ERROR_LIMIT, _TRACEBACK_LIMIT = 1000, 8000  # characters
# How many are written. The second half of a burst is kept for groups that have had none for a second.
_BURST, _EACH_SECOND = 2000, 50

Entry = tuple[float, None, str, str]  # as of any log: a time, no rank, a request id and a text


def shortened(text: str, limit: int) -> str:
    """With both ends, since a traceback's point is at its end."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def failure_fields(error: str, traceback: str) -> dict[str, str]:
    return {"error": shortened(error, _ERROR_LIMIT), "traceback": shortened(traceback, _TRACEBACK_LIMIT)}


def failure_in(line: Line) -> dict[str, Any] | None:
    """None for a line that a reader has added, to say that some are missing."""
    if "request_id" not in line:
        return None
    return {"time": line["time"], "request_id": line["request_id"], **json.loads(line["text"])}


def _kind_of(error: str, traceback: str) -> str:
    """Its class and where it was raised. Messages differ too often to go by."""
    start = traceback.rfind('  File "')
    place = traceback[start : traceback.find("\n", start)].rpartition("/")[2] if start >= 0 else ""
    return f"{error.partition(': ')[0]} {place}"[:400]


@dataclass
class _Group:
    first: float
    latest: dict[str, Any]
    request_ids: tuple[str, ...] = ()  # the newest first
    count: int = 0
    unwritten: int = 0
    messages_differ: bool = False


class FailureLog:
    def __init__(self, write: Callable[[list[Entry]], None], clock: Callable[[], float] = time.time) -> None:
        self._write = write
        self._clock = clock
        self._groups: OrderedDict[str, _Group] = OrderedDict()
        self._allowance, self._allowed_at = float(_BURST), clock()

    def record(self, call: FailedCall) -> None:
        now, kind = self._clock(), _kind_of(call.error, call.traceback)
        group = self._groups.get(kind)
        is_news = group is None or now - group.latest["time"] >= 1
        if not self._may_write(now, reserve=0 if is_news else _BURST // 2) and group is not None:
            group.count += 1
            group.unwritten += 1
            group.messages_differ |= shortened(call.error, _ERROR_LIMIT) != group.latest["error"]
            return
        failure: dict[str, Any] = {
            **failure_fields(call.error, call.traceback),
            "method": call.method[:REQUEST_ID_LIMIT],
            "replica": call.replica,
            "is_job": call.is_job,
            "count": 1 + (group.unwritten if group else 0),  # with those before it that were not written
        }
        request_id = call.request_id[:REQUEST_ID_LIMIT]
        self._add(kind, {"time": now, "request_id": request_id, **failure}, 1).unwritten = 0
        if self._allowance >= 1:
            self._allowance -= 1
            self._write([(now, None, request_id, json.dumps(failure))])

    def _may_write(self, now: float, reserve: int) -> bool:
        self._allowance = min(self._allowance + max(now - self._allowed_at, 0) * _EACH_SECOND, _BURST)
        self._allowed_at = now
        return self._allowance >= reserve + 1

    def _add(self, kind: str, failure: dict[str, Any], count: int) -> _Group:
        group = self._groups.setdefault(kind, _Group(failure["time"], failure))
        group.count += count
        group.messages_differ |= failure["error"] != group.latest["error"]
        group.first = min(group.first, failure["time"])
        if failure["time"] >= group.latest["time"]:
            group.latest = failure
            group.request_ids = tuple(dict.fromkeys((failure["request_id"], *group.request_ids)))[:_EXAMPLES]
            self._groups.move_to_end(kind)
        if len(self._groups) > GROUPS:
            self._groups.popitem(last=False)
        return group

    def recall(self, lines: Iterable[Line]) -> None:
        """Those that earlier gateways wrote."""
        for failure in filter(None, map(failure_in, lines)):
            self._add(_kind_of(failure["error"], failure["traceback"]), failure, failure["count"])

    def groups(self) -> list[dict[str, Any]]:
        """Each is its latest failure, with the `count` of all."""
        return [
            group.latest
            | {"kind": kind, "count": group.count, "first": group.first, "request_ids": group.request_ids}
            | {"messages_differ": group.messages_differ}
            for kind, group in self._groups.items()
        ]
