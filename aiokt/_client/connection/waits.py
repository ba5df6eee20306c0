"""What a call in a service waits for, as its worker's search for deadlocks sees it, from another thread."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from aiokt._context import current, place
from aiokt.wire.errors import Overloaded
from aiokt.wire.schema.waits import Wait, job_wait

if TYPE_CHECKING:
    from aiokt._client.connection.attempt import Attempt


class _Work:
    def __init__(self, namespace: str, service: str, id: str) -> None:
        self.namespace = namespace
        self.id = id
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()

    def is_awaited_by(self, task: object) -> bool:
        return task is self._task

    def refuse(self, error: Overloaded) -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._refuse, error)

    def _refuse(self, error: Overloaded) -> None:
        raise NotImplementedError


class AttemptWait(_Work):
    """`fail` ends the attempt as if its service had."""

    def __init__(
        self, namespace: str, service: str, id: str, attempt: "Attempt", fail: Callable[[Exception], None]
    ) -> None:
        super().__init__(namespace, service, id)
        self._attempt = attempt
        self._fail = fail

    def look(self) -> tuple[Wait | None, int]:
        if not self._attempt.call:
            return Wait("", self._service, "kept"), 0  # all that are kept wait for the same
        unread, is_stalled = self._attempt.unread()
        if self._attempt.ended or (unread and not is_stalled):
            return None, 0
        return Wait(self.id, self._service, "unread" if unread else "sent"), unread

    def is_awaited_by(self, task: object) -> bool:
        return task is self._task and not self._attempt.answer.done()

    def _refuse(self, error: Overloaded) -> None:
        if not self._attempt.call:
            self._fail(error)


class _JobWait(_Work):
    def __init__(self, namespace: str, service: str, job_id: str, limit: asyncio.Timeout) -> None:
        super().__init__(namespace, service, job_wait(job_id))
        self.limit: asyncio.Timeout | None = limit
        self.refusal: Overloaded | None = None

    def look(self) -> tuple[Wait | None, int]:
        return Wait(self.id, self._service, "kept"), 0

    def _refuse(self, error: Overloaded) -> None:
        if self.limit is not None and not self.limit.expired():
            self.refusal = error
            self.limit.reschedule(0)


def note_job_poll(namespace: str, service: str, job_id: str, *, is_queued: bool) -> None:
    """Whoever asks for a job's status may be waiting for it."""
    place.note_poll(namespace, Wait(job_wait(job_id), service, "kept"), is_queued)


@contextlib.contextmanager
def waiting_for_job(namespace: str, service: str, job_id: str, limit: asyncio.Timeout) -> Iterator[None]:
    """Use within `limit`. If the job needs the running call's own slot, this raises Overloaded."""
    wait = _JobWait(namespace, service, job_id, limit)
    forget = place.watch(current.get(), wait)
    try:
        yield
    except asyncio.CancelledError:
        if wait.refusal is None:
            raise
        wait.refusal.args = (f"{wait.refusal}. The job {job_id} stays queued",)
        raise wait.refusal from None
    finally:
        wait.limit = None
        if forget is not None:
            forget()
