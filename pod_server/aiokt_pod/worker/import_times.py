"""Which libraries the import of a target spends its time in, found by looking at its stack now and then."""

import sys
import threading
import time
from collections import defaultdict
from types import FrameType

from aiokt_pod.worker.assignment import Assignment

_INTERVAL = 0.05
_SLOW = 1.0


class ImportTimes:
    """Measures during a `with` block."""

    def __init__(self, assignment: Assignment) -> None:
        self._own = assignment.project_path
        self._began = time.monotonic()
        self._seconds: dict[str, float] = defaultdict(float)
        self._done = threading.Event()

    def __enter__(self) -> None:
        threading.Thread(target=self._sample, args=[threading.get_ident()], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def advice(self) -> str | None:
        """If they took most of the time until now, and that was long."""
        total = sum(self._seconds.values())
        if total < max(_SLOW, (time.monotonic() - self._began) / 2):
            return None
        ranked = sorted(self._seconds.items(), key=lambda each: -each[1])
        slowest = {name: seconds for name, seconds in ranked if seconds >= min(total / 10, ranked[0][1])}
        times = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in slowest.items())
        return (
            f"imports took most of this deploy ({times}). "
            f"With .serving(preload={list(slowest)}) the next worker has them ready"
        )

    def _sample(self, thread: int) -> None:
        last = self._began
        while not self._done.wait(_INTERVAL):
            now = time.monotonic()
            if library := self._library(sys._current_frames().get(thread)):
                self._seconds[library] += now - last
            last = now

    def _library(self, frame: FrameType | None) -> str | None:
        """The outermost that is being imported."""
        found = None
        while frame is not None:
            name = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_library = name not in sys.stdlib_module_names and not name.startswith(("aiokt", "__"))
            if is_library and frame.f_code.co_name == "<module>":
                found = found if frame.f_code.co_filename.startswith(self._own) else name
            frame = frame.f_back
        return found
