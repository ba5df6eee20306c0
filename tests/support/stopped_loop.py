"""Timers that run only when a test lets time pass."""

import asyncio


class StoppedLoop:
    """The running loop as a protocol sees it, with a clock of its own."""

    def __init__(self):
        self._loop, self._now, self._timers = asyncio.get_running_loop(), 0, []

    def __getattr__(self, name):
        return getattr(self._loop, name)

    def time(self):
        return self._now

    def call_at(self, when, callback):
        handle = asyncio.Handle(callback, (), self._loop)
        self._timers.append((when, handle, callback))
        return handle

    def call_later(self, delay, callback):
        return self.call_at(self._now + delay, callback)

    def advance(self, seconds):
        self._now += seconds
        timers, self._timers = self._timers, []
        for when, handle, callback in timers:
            if when > self._now:
                self._timers.append((when, handle, callback))
            elif not handle.cancelled():
                callback()
