"""What a call has sent on its way that its caller may not have. No I/O."""

from collections import deque

from aiokt.wire.protocol.frames import CREDIT, LANE, LOG, NOTE, Frame, cost
from aiokt.wire.schema.resuming import NO_LANE, Progress
from aiokt.wire.schema.status import dropped_lines

LOG_LIMIT = 1024**2  # the latest output
_LOG_COST = 128  # of a frame, on top of its text
_TOPIC_LIMIT = 1024


def _lane_of(frame: Frame) -> tuple[int, Frame]:
    return (frame[2], frame[3]) if frame[0] == LANE else (NO_LANE, frame)


class _Values:
    """One lane's frames. Credit comes back only for those that have arrived, so one window bounds them."""

    def __init__(self) -> None:
        self.frames: deque[tuple[int, Frame]] = deque()  # each with the cost of all before it
        self.sent = self.repaid = 0

    def add(self, frame: Frame, price: int) -> None:
        self.frames.append((self.sent, frame))
        self.sent += price

    def repay(self, credit: int) -> None:
        self.repaid = min(self.repaid + credit, self.sent)
        while self.frames and self.frames[0][0] < self.repaid:
            self.frames.popleft()


class Replay:
    def __init__(self, *, whole: bool = False) -> None:
        """With `whole`, even the frames that have arrived are kept."""
        self._whole = whole
        self._lanes: dict[int, _Values] = {}
        self._logs: deque[Frame] = deque()
        self._log_bytes = 0
        self._lines: dict[str, int] = {}  # by source: how many there have been
        self._notes: dict[str, tuple[int, Frame]] = {}  # by topic: how many there have been, and the last
        self._answered: set[str] = set()

    @property
    def size(self) -> int:
        notes = sum(len(frame[3]) for _, frame in self._notes.values())
        return self._log_bytes + notes + sum(lane.sent - lane.repaid for lane in self._lanes.values())

    def keep(self, frame: Frame) -> Frame:
        """Take a frame for the caller, and give it as it is to be sent."""
        if frame[0] == LOG:
            return self._keep_lines(frame[2], frame[3])
        if frame[0] == NOTE:
            topic = frame[2]
            if topic in self._notes or len(self._notes) < _TOPIC_LIMIT:
                self._notes[topic] = self._notes.get(topic, (0,))[0] + 1, frame
                self._answered.discard(topic)
        else:
            lane, inner = _lane_of(frame)
            if lane not in self._lanes:
                self._lanes[lane] = _Values()
            self._lanes[lane].add(frame, cost(inner))
        return frame

    def _keep_lines(self, source: str, text: bytes) -> Frame:
        last = self._lines[source] = self._lines.get(source, 0) + text.count(b"\n") + 1
        self._logs.append(frame := [LOG, 0, source, last, text])
        self._log_bytes += len(text) + _LOG_COST
        while self._log_bytes > LOG_LIMIT:
            self._log_bytes -= len(self._logs.popleft()[4]) + _LOG_COST
        return frame

    def hear(self, frame: Frame) -> None:
        """See a frame from the caller."""
        lane, inner = _lane_of(frame)
        if inner[0] == CREDIT and lane in self._lanes and not self._whole:
            self._lanes[lane].repay(inner[2])
        elif inner[0] == NOTE and inner[2] in self._notes:
            self._answered.add(inner[2])

    def lost_requests(self, progress: Progress) -> list[Frame]:
        """What the caller sent, or owes, that never came. A caller that resumes has paid for all it has."""
        frames: list[Frame] = []
        for lane, values in self._lanes.items():
            if (owed := min(progress.values.get(lane, 0), values.sent) - values.repaid) > 0:
                frames.append([CREDIT, 0, owed] if lane == NO_LANE else [LANE, 0, lane, [CREDIT, 0, owed]])
        for topic, (count, _) in self._notes.items():
            if (
                topic in progress.replies
                and progress.notes.get(topic) == count
                and topic not in self._answered
            ):
                frames.append([NOTE, 0, topic, progress.replies[topic]])
        return frames

    def lost_replies(self, progress: Progress) -> list[Frame]:
        """What the caller lacks. Frames that cost nothing, such as OPEN, may come twice."""
        frames = self._lost_lines(progress.lines)
        frames += [
            frame for topic, (count, frame) in self._notes.items() if progress.notes.get(topic, 0) < count
        ]
        for lane, values in self._lanes.items():
            frames += [frame for start, frame in values.frames if start >= progress.values.get(lane, 0)]
        return frames

    def _lost_lines(self, seen: dict[str, int]) -> list[Frame]:
        unseen = [frame for frame in self._logs if frame[3] > seen.get(frame[2], 0)]
        before = dict(self._lines)  # by source: the last line that is no longer kept, or was seen
        for _, _, source, last, text in reversed(unseen):
            before[source] = last - text.count(b"\n") - 1
        gaps: list[Frame] = [
            [LOG, 0, source, last, dropped_lines(last - seen.get(source, 0)).encode()]
            for source, last in before.items()
            if last > seen.get(source, 0)
        ]
        return gaps + unseen
