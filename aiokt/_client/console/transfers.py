"""How far a transfer is. A short one says nothing. On a terminal, one line is drawn over and over."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from aiokt._client.console.output import can_redraw, notice, redraw

_QUIET_FOR = 2.0
_REDRAW_EVERY = 0.25
_LINE_EVERY = 10.0


class TransferProgress:
    """For a block on an event loop. A `verbose` one, or one that has shown, ends with a summary."""

    def __init__(self, title: str, *, verbose: bool) -> None:
        self.size = 0  # of the whole, for the summary
        self._title = title if title.isprintable() else ascii(title)
        self._needs_summary = verbose
        self._began = self._step_began = time.monotonic()
        self._verb, self._total, self._left = "", 0, 0

    def __enter__(self) -> Self:
        self._show_after(_QUIET_FOR if can_redraw() else _LINE_EVERY)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._timer.cancel()
        if self._needs_summary and can_redraw():
            redraw("")
        if self._needs_summary and error is None:
            moved = f", {_amount(self._total)} {self._verb}" if self._verb else ""
            notice(f"{self._title}: {_amount(self.size)}{moved}, in {time.monotonic() - self._began:.1f} s")

    def step(self, verb: str) -> Callable[[int], None]:
        """Gives what hears how many bytes are left to be `verb`, as in "sent"."""

        def hear(left: int) -> None:
            if verb != self._verb:
                self._verb, self._total, self._step_began = verb, left, time.monotonic()
            self._left = left

        return hear

    def _show_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._show)

    def _show(self) -> None:
        self._needs_summary = True
        (redraw if can_redraw() else notice)(f"{self._title}: {self._state()}")
        self._show_after(_REDRAW_EVERY if can_redraw() else _LINE_EVERY)

    def _state(self) -> str:
        if not self._left:
            return f"working, for {time.monotonic() - self._began:.0f} s"
        done = max(self._total - self._left, 0)
        rate = done / max(time.monotonic() - self._step_began, 1e-3)
        pace = f", {_amount(rate)}/s, {timedelta(seconds=round(self._left / rate))} left" if rate else ""
        return f"{_amount(done)} of {_amount(self._total)} {self._verb}{pace}"


def _amount(size: float) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next((f"{size / n:,.1f} {unit}" for unit, n in units if size >= n), f"{size:.0f} B")
