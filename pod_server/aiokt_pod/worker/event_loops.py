"""The standard event loop, for code that cannot do with the worker's faster one."""

import asyncio
import os
import sys
import threading

from aiokt_pod.worker.threads import NAME_PREFIX

if sys.version_info < (3, 14):  # from then on, a plain program is given no loop either

    class _LoopsForCalls(asyncio.DefaultEventLoopPolicy):
        """`get_event_loop` makes a loop in a call's thread, as it does in a program's main thread."""

        def get_event_loop(self) -> asyncio.AbstractEventLoop:
            try:
                return super().get_event_loop()
            except RuntimeError:
                if not threading.current_thread().name.startswith(NAME_PREFIX):
                    raise
            self.set_event_loop(self.new_event_loop())
            return super().get_event_loop()


class OfferedLoop:
    """A standard loop that is the current one while the user's code is imported."""

    def __init__(self) -> None:
        if sys.version_info < (3, 14):
            asyncio.set_event_loop_policy(_LoopsForCalls())
        self._loop = asyncio.new_event_loop()
        self._holders = self._count_holders()

    def _count_holders(self) -> int:
        asyncio.set_event_loop(self._loop)
        return sys.getrefcount(self._loop)

    def if_needed(self) -> asyncio.AbstractEventLoop | None:
        """The loop, if calls must run on it. A variable, task or connection that holds it expects them to."""
        is_asked_for = os.environ.get("AIOKT_STANDARD_LOOP", "0") not in ("", "0")
        if is_asked_for or "nest_asyncio" in sys.modules or self._count_holders() > self._holders:
            return asyncio.new_event_loop() if self._loop.is_closed() else self._loop
        self._loop.close()
        return None
