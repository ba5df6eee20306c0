"""`kt.context()`: what code in a service can learn about the call that it runs and where it runs."""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from aiokt.wire.errors import Overloaded
    from aiokt.wire.schema.waits import Wait


class RunningCall(Protocol):
    @property
    def request_id(self) -> str: ...

    @property
    def model_id(self) -> str | None: ...

    @property
    def deadline(self) -> float | None:
        """By `time.monotonic`."""

    @property
    def via(self) -> str:
        """The services that wait on a call made from this one, joined by commas."""

    @property
    def trace(self) -> str | None: ...

    @property
    def cancelled(self) -> bool: ...

    def on_cancel(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Run `callback` once the call is cancelled, on any thread. Gives a function that undoes this."""


class NestedWork(Protocol):
    """A call or a job that a running call may be waiting for. Any thread may use it."""

    namespace: str

    def look(self) -> "tuple[Wait | None, int]":
        """The wait, if there is one now, and a number that changes as its stream is read."""

    def is_awaited_by(self, task: object) -> bool:
        """Whether that task can be waiting for nothing else."""

    def refuse(self, error: "Overloaded") -> None:
        """End the wait, unless the call has left this process."""


# Has the worker look for deadlocks behind the work. Gives a function that ends this, or None if it cannot.
Watch = Callable[[RunningCall | None, NestedWork], Callable[[], object] | None]
# Tells it of a look at a job's status: the namespace, the wait that this may be, and if the job is queued.
NotePoll = Callable[[str, "Wait", bool], None]

current: contextvars.ContextVar[RunningCall | None] = contextvars.ContextVar("aiokt_call", default=None)


class Place:
    """Where this process stands. A worker fills it in before it imports the user's code."""

    service: str | None = None
    replica: str | None = None
    revision: int | None = None
    rank: int = 0
    world_size: int = 1
    draining: bool = False
    variables = contextvars.Context()  # as the target's start left them; each call gets a copy

    def __init__(self) -> None:
        self.runs_calls = False
        self.load: float | None = None  # the latest that `kt.report` was given
        self.on_load: Callable[[], None] = lambda: None
        self.watch: Watch = lambda call, work: None
        self.note_poll: NotePoll = lambda namespace, wait, is_queued: None


place = Place()


class Context:
    """A live view: `cancelled` and `draining` change while the call runs."""

    __slots__ = ("_call",)

    def __init__(self, call: RunningCall | None) -> None:
        self._call = call

    @property
    def request_id(self) -> str | None:
        return self._call.request_id if self._call else None

    @property
    def model_id(self) -> str | None:
        return self._call.model_id if self._call else None

    @property
    def cancelled(self) -> bool:
        """Whether the caller has given up. A thread cannot be interrupted, so long sync code should look."""
        return self._call is not None and self._call.cancelled

    @property
    def draining(self) -> bool:
        """Whether this process takes no new calls, and will stop once its running ones end."""
        return place.draining

    @property
    def service(self) -> str | None:
        return place.service

    @property
    def replica(self) -> str | None:
        return place.replica

    @property
    def revision(self) -> int | None:
        return place.revision

    @property
    def rank(self) -> int:
        return place.rank

    @property
    def world_size(self) -> int:
        return place.world_size

    def __repr__(self) -> str:
        names = (name for name, member in vars(Context).items() if isinstance(member, property))
        return f"Context({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def context() -> Context:
    """The running call and its service. Outside a service, names are None and it is rank 0 of 1."""
    return Context(current.get())
