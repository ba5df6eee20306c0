"""What lets a call go on under another gateway. docs/protocol.md tells how the parts fit."""

from dataclasses import dataclass, field
from typing import Any, Final

from aiokt.wire.errors import ProtocolError

RESUME_WINDOW: Final = 120.0  # how long clients and pods wait for the next gateway, by default
NO_LANE: Final = -1
# Begins the name of a client that resumes with nothing of a result that was half sent, as a batch does.
KEEPS_NO_PART: Final = "~"


@dataclass(slots=True)
class Progress:
    """How much of a call's answer has reached its caller."""

    since: int = 0  # the last stamp that the caller had when the call first lost its gateway
    values: dict[int, int] = field(default_factory=dict)  # by lane: the credit that they cost
    lines: dict[str, int] = field(default_factory=dict)  # by source: the number of the last log line
    notes: dict[str, int] = field(default_factory=dict)  # by topic: how many
    replies: dict[str, bytes] = field(default_factory=dict)  # by topic: the caller's own, to the last one

    def dump(self) -> list[Any]:
        return [self.since, list(self.values.items()), self.lines, self.notes, self.replies]

    @classmethod
    def load(cls, data: Any) -> "Progress":
        try:
            since, values, lines, notes, replies = data
            progress = cls(since, dict(values), lines, notes, replies)
            counts = [since, *progress.values.values(), *lines.values(), *notes.values()]
            if (
                all(type(count) is int and count >= 0 for count in counts)
                and all(type(lane) is int and NO_LANE <= lane < 2**32 for lane in progress.values)
                and all(type(reply) is bytes for reply in replies.values())
            ):
                return progress
        except (AttributeError, TypeError, ValueError):
            pass
        raise ProtocolError("the progress of a resumed call is malformed")


@dataclass(frozen=True)
class Holdings:
    """What a pod has of calls, beyond those that its present gateway has sent it."""

    orphans: int = 0  # calls that take up a worker, and are open on no session
    cancelled: int = 0  # those of them that have been cancelled
    unclaimed: bool = False  # whether it keeps calls, running or ended, for clients that have not come back
    expired: bool = False  # whether it has ever given up on a client
    full: tuple[str, ...] = ()  # the clients for which it holds all that it may
