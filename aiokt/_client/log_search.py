"""From the options of `logs`, as users write them, to the arguments of the operation."""

import contextlib
import time
from datetime import datetime, timedelta
from typing import Any

from aiokt._client.options import whole_number
from aiokt.wire.schema.status import REQUEST_ID_LIMIT

Since = float | str | timedelta | datetime

_LONGEST = 10 * 365 * 86400  # a number beyond it is surely a time, and not a duration
_CLOCKS_DIFFER_BY = 60.0


class _Unstated(int):
    """A `tail` that was not given. A search is not cut to it."""


USUAL_TAIL: int = _Unstated(100)


def search_arguments(
    tail: int | None, since: Since | None, request_id: str | None, events: bool
) -> dict[str, Any]:
    """Without those that are not given, since a gateway of an earlier release refuses them."""
    arguments: dict[str, Any] = {}
    if since is not None:
        arguments["since"] = _moment(since)
    if request_id is not None:
        if not isinstance(request_id, str) or not request_id:
            raise ValueError(f"request_id must be text that is not empty, not {request_id!r:.100}")
        if len(request_id) > REQUEST_ID_LIMIT:
            raise ValueError(
                f"lines keep the first {REQUEST_ID_LIMIT} characters of a request id; give those"
            )
        arguments["request_id"] = request_id
    is_whole = tail is None or (tail is USUAL_TAIL and arguments)
    arguments["tail"] = None if is_whole else whole_number("tail", tail)
    return arguments | ({"events": True} if events else {})


def _moment(since: Since) -> float:
    from aiokt._resources.values import seconds

    now, moment = time.time(), None
    with contextlib.suppress(ValueError, OverflowError):
        if (ago := seconds(since, "since")) < _LONGEST:
            return now - ago
    with contextlib.suppress(ValueError, OverflowError, OSError):
        given = datetime.fromisoformat(since) if isinstance(since, str) else since
        moment = given.timestamp() if isinstance(given, datetime) else None
    if moment is None:
        raise ValueError(
            "since must be how long ago, such as 90s, 12h or 1d6h, or a time, such as 2026-03-01T14:30 "
            f"or a datetime; not {since!r:.100}"
        )
    if moment > now + _CLOCKS_DIFFER_BY:
        raise ValueError(f"since is in the future: {since}. A time with no zone is this machine's local time")
    return moment
