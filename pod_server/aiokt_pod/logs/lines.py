"""Pieces of output to whole lines, for each call apart, within limits on their length and rate."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

LINE_LIMIT = 64 * 1024
RATE = 4 * 1024 * 1024  # bytes a second
BURST = 12 * 1024 * 1024
LINE_COST = 128  # on top of its bytes
_REDRAW_INTERVAL = 1.0
_BATCH_BYTES = 200 * 1024  # leaves room in a frame


@dataclass
class _PartialLine:
    shown: float  # when the line began, or a progress bar on it was last passed on
    text: bytes = b""
    cut: int = 0  # bytes past the limit
    dropped: int = 0  # earlier lines


class Lines:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.unfinished: dict[int, _PartialLine] = {}
        self._clock = clock
        self._allowance: float = BURST
        self._now = clock()

    def feed(self, call: int, data: bytes) -> list[str]:
        before, self._now = self._now, self._clock()
        self._allowance = min(BURST, self._allowance + (self._now - before) * RATE)
        line = self.unfinished.pop(call, None) or _PartialLine(self._now)
        lines: list[str] = []
        *ends, rest = data.split(b"\n")
        for index, end in enumerate(ends):
            if self._allowance <= 0:
                line.text, line.cut, line.dropped = b"", 0, line.dropped + len(ends) - index
                break
            _extend(line, end)
            lines += self._take(line)
        if b"\r" in rest and line.text and self._now - line.shown >= _REDRAW_INTERVAL:
            end, _, rest = rest.partition(b"\r")
            _extend(line, end)
            lines += self._take(line)
        _extend(line, rest)
        if line.text or line.dropped:
            self.unfinished[call] = line
        return lines

    def finish(self, call: int) -> list[str]:
        """What is left of a call's output once no more can come."""
        line = self.unfinished.pop(call, None)
        if line is None:
            return []
        return self._take(line) if line.text else [_dropped(line.dropped)]

    def _take(self, line: _PartialLine) -> list[str]:
        self._allowance -= len(line.text) + LINE_COST
        text = line.text.rstrip(b"\r").decode(errors="replace")
        if line.cut:
            text += f" [aiokt cut {line.cut} more bytes from this line]"
        lines = [_dropped(line.dropped), text] if line.dropped else [text]
        line.text, line.cut, line.dropped, line.shown = b"", 0, 0, self._now
        return lines


def _extend(line: _PartialLine, data: bytes) -> None:
    text = line.text + data
    # As on a terminal, what follows a carriage return replaces what came before it.
    if start := text.rstrip(b"\r").rfind(b"\r") + 1:
        text, line.cut = text[start:], 0
    line.text = text[:LINE_LIMIT]
    line.cut += len(text) - len(line.text)


def _dropped(count: int) -> str:
    return f"[aiokt dropped {count} lines: a worker may write about {RATE >> 20} MiB of output a second]"


def batches(lines: Iterable[str], overhead: int = 1) -> Iterator[list[str]]:
    """Group lines so that each group fits in a frame, with `overhead` more bytes for each line."""
    batch: list[str] = []
    size = 0
    for line in lines:
        cost = overhead + (len(line) if line.isascii() else len(line.encode()))
        if batch and size + cost > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(line)
        size += cost
    if batch:
        yield batch
