"""What the gateway lets a client send to one service, and what the client tells it in return.

Each priority may use all of it. So no call waits in its client behind a lower one, and only the service's
queue has to put them in order.
"""

import asyncio
from typing import Protocol

from aiokt.wire.protocol.endpoints import Caller

_FIRST_LIMIT = 1024


class LimitedSession(Protocol):
    loop: asyncio.AbstractEventLoop
    caller: Caller
    first_room: float
    trusted_until: float


class AllowanceUser(Protocol):
    reported: int  # of its backlog, to the gateway

    @property
    def backlog(self) -> int: ...

    def drain(self) -> None: ...

    def drain_paced(self) -> None: ...


class Allowance:
    def __init__(self, session: LimitedSession, service: str) -> None:
        self.service = service
        self.limit = _FIRST_LIMIT  # of open calls
        self.room = session.first_room  # for a map's items
        self.share: int | None = None  # of a service that has `max_queued`: the most items to send
        self.paused = False  # maps are, until the next gateway: what is on its way as this one closes is lost
        self.users: list[AllowanceUser] = []
        self.report_due = False
        self._session = session

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        for user in self.users:
            user.drain()

    def set_room(self, room: float) -> None:
        self.room = room
        for user in self.users:
            user.drain_paced()

    def start_over(self) -> None:
        """The next gateway has been told nothing."""
        self.paused = False
        for user in self.users:
            user.reported = 0
        self.set_room(self.room)

    def report_soon(self) -> None:
        self.report_due = True
        self._session.loop.call_soon(self._report)

    def _report(self) -> None:
        self.report_due = False
        before = sum(user.reported for user in self.users)
        for user in self.users:
            user.reported = user.backlog
        if (backlog := sum(user.reported for user in self.users)) != before:
            self._session.caller.note("backlog", [self.service, backlog])
