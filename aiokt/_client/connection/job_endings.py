"""Waiting for jobs to end. Many waits share one operation, so there may be any number of them."""

import asyncio
import contextlib
import contextvars
from typing import TYPE_CHECKING, Any

from aiokt._client.connection import repeating
from aiokt._client.connection.job_requests import FEATURE
from aiokt._client.connection.repeating import SessionSource

if TYPE_CHECKING:
    from aiokt._client.connection.session import ClientSession

Answer = list[Any] | None  # state, codec and outcome; or None, if the gateway must be asked for them
_GROUP_LIMIT = 5000
_MERGED_FROM = 512  # open groups


class _Wait:
    __slots__ = ("answer", "group")

    def __init__(self, group: "_WaitGroup") -> None:
        self.answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.group = group


class _WaitGroup:
    """The waits on one service that began in one tick of the loop, and those of groups that it took over."""

    def __init__(self, client: SessionSource, namespace: str, service: str) -> None:
        self.waits: dict[str, set[_Wait]] = {}
        self._place = client, namespace, service, asyncio.get_running_loop()
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        self._task.add_done_callback(self._end)
        _forming[self._place] = self

    def leave(self, id: str, wait: _Wait) -> None:
        if (waits := self.waits.get(id)) is not None:
            waits.discard(wait)
            if not waits:
                del self.waits[id]
            if not self.waits:
                self._close()
                self._task.cancel()

    def _close(self) -> None:
        if _forming.get(self._place) is self:
            del _forming[self._place]

    async def _run(self) -> None:
        self._close()
        client, namespace, service, _ = self._place
        if len(_open) >= _MERGED_FROM:
            self._take_over_smaller()
        _open.add(self)
        await repeating.repeat(client, namespace, self._follow, service=service, patient=True)

    def _take_over_smaller(self) -> None:
        """A wait moves only to a much larger group, and so only a few times."""
        kin = [group for group in list(_open) if group._place == self._place]
        for group in sorted(kin, key=lambda group: len(group.waits)):
            if len(group.waits) > min(2 * len(self.waits), _GROUP_LIMIT - len(self.waits)):
                return
            while group.waits:
                id, waits = group.waits.popitem()
                self.waits.setdefault(id, set()).update(waits)
                for wait in waits:
                    wait.group = self
            _open.remove(group)
            group._task.cancel()

    async def _follow(self, session: "ClientSession") -> None:
        from aiokt.wire.calls.operations import follow

        if FEATURE not in session.welcome:
            self._answer(dict.fromkeys(self.waits))
            return
        asked = {"name": self._place[2], "ids": list(self.waits)}
        async with contextlib.aclosing(follow(session.caller, "jobs.results", asked)) as reports:
            async for answers in reports:
                self._answer(answers)
                if not self.waits:
                    return

    def _answer(self, answers: dict[str, Answer]) -> None:
        for id, answer in answers.items():
            for wait in self.waits.pop(id, ()):
                if not wait.answer.done():
                    wait.answer.set_result(answer)

    def _end(self, task: asyncio.Task[None]) -> None:
        self._close()
        _open.discard(self)
        if not task.cancelled() and (error := task.exception()):
            for wait in (wait for waits in self.waits.values() for wait in waits if not wait.answer.done()):
                wait.answer.set_exception(error)
        self._answer(dict.fromkeys(self.waits))


_forming: dict[tuple[SessionSource, str, str, asyncio.AbstractEventLoop], _WaitGroup] = {}
_open: set[_WaitGroup] = set()


async def ending_of(client: SessionSource, namespace: str, service: str, id: str) -> Answer:
    group = _forming.get((client, namespace, service, asyncio.get_running_loop()))
    if group is None or len(group.waits) >= _GROUP_LIMIT:
        group = _WaitGroup(client, namespace, service)
    wait = _Wait(group)
    group.waits.setdefault(id, set()).add(wait)
    try:
        return await wait.answer
    finally:
        wait.group.leave(id, wait)
