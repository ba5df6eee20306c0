"""Who waits for whom. Workers tell the gateway, and read it back to find deadlocks among services."""

from dataclasses import dataclass, field
from typing import Literal

# sent:   a call that has left its client.
# kept:   one that has not, or a job. It needs a slot, unless the gateway knows it to be running.
# unread: a stream that is as far ahead as it may be, and so waits for its reader in turn.
WaitKind = Literal["sent", "kept", "unread"]


def job_wait(job_id: str) -> str:
    return f"job:{job_id}"


@dataclass(frozen=True)
class Wait:
    id: str  # the option `wait` of the call that is waited for
    service: str
    kind: WaitKind = "sent"


@dataclass(frozen=True)
class WaitingCall:
    id: str  # its option `wait`, if it has one
    method: str = ""
    waits: tuple[Wait, ...] = ()
    thread: Literal["has", "needs"] | None = None


@dataclass(frozen=True)
class Guesses:
    """What may hold a worker's calls up. It is ground for a warning, and never for a refusal."""

    unowned: tuple[Wait, ...] = ()  # of no running call: a thread's, a batch's, or for a job that is polled
    calls: tuple[WaitingCall, ...] = ()  # that have run for as long, and so may be waiting for those
    is_loop_blocked: bool = False


@dataclass(frozen=True)
class WorkerWaits:
    """One worker's calls that cannot go on by themselves."""

    replica: str
    worker: str
    serial: int  # rises with each report
    threads: int
    calls: tuple[WaitingCall, ...] = ()
    guesses: Guesses = Guesses()


@dataclass(frozen=True)
class WaitSummary:
    """Enough to rule out nearly every deadlock."""

    services: tuple[str, ...] = ()  # that are waited for
    is_full: bool = False  # calls that wait may hold every slot or thread of a kind
    warning: str = ""  # from a worker, of a deadlock that it cannot prove


@dataclass(frozen=True)
class ServiceWaits:
    reports: tuple[bytes, ...] = ()  # each a packed WorkerWaits, which the gateway does not read
    slots: dict[str, int] = field(default_factory=dict)  # of each replica that takes calls
    draining: dict[str, int] = field(default_factory=dict)  # and of each that takes only its sessions'
    processes: int = 1  # in each
    is_gang: bool = False  # a call needs a slot in every replica
    queued: dict[str, str] = field(default_factory=dict)  # by id: the one replica that it waits for, or ""
    running: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by id: where
