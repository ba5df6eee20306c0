"""Telling the server what every thread and task is doing, whatever state the loop is in.

A thread of its own answers each byte that comes on the stack socket with text and a NUL. It needs the GIL,
so the server may also send a signal, on which C code writes the threads' stacks to the same socket.
"""

import asyncio
import faulthandler
import gc
import inspect
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from aiokt_pod.worker.assignment import ABANDONED_STACKS, STACK_SIGNAL
from aiokt_pod.worker.call import WorkerCall

_HERE = os.path.dirname(__file__)
_MACHINERY = (_HERE, os.path.dirname(asyncio.__file__), threading.__file__)
_TITLES = 10  # of those that share a stack


def serve_stacks(descriptor: int, loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
    os.set_inheritable(descriptor, False)
    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)
    end = socket.socket(fileno=descriptor)
    end.sendall(b"\0")  # from now on the signal does no harm
    threading.Thread(target=_answer, args=(end, loop), name="aiokt-stacks", daemon=True).start()


def _answer(end: socket.socket, loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
    with end:
        while request := end.recv(1):
            try:
                text = _describe(loop(), only_abandoned=request == ABANDONED_STACKS)
            except Exception:  # all that it reads is changing meanwhile
                text = traceback.format_exc()
            end.sendall(text.replace("\0", " ").encode(errors="backslashreplace") + b"\0")


def _describe(loop: asyncio.AbstractEventLoop, *, only_abandoned: bool) -> str:
    titles: dict[str, list[str]] = {}
    for title, frames in [*_threads(), *_tasks(loop)]:
        call = _call_in(frames)
        theirs = next((i for i, frame in enumerate(frames) if not _is_machinery(frame)), None)
        only_waits = theirs is None and title.startswith("Task")
        if only_abandoned and (only_waits or not (call and call.cancelled)):
            continue
        if call is not None:
            title += f", in the {'abandoned ' * call.cancelled}call {call.request_id}"
        stack = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames[theirs:])
        titles.setdefault("".join(stack.format()), []).append(title)
    return "\n".join(f"{_heading(each)}:\n{stack}" for stack, each in titles.items())


def _heading(titles: list[str]) -> str:
    more = len(titles) - _TITLES
    return "\n".join(titles[:_TITLES]) + (f"\nand {more} more" if more > 0 else "")


def _threads() -> Iterator[tuple[str, list[FrameType]]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, innermost in reversed(sys._current_frames().items()):
        if ident != threading.get_ident():
            frames = [frame for frame, _ in traceback.walk_stack(innermost)]
            yield f"Thread {names.get(ident, ident)}", frames[::-1]


def _tasks(loop: asyncio.AbstractEventLoop) -> Iterator[tuple[str, list[FrameType]]]:
    for task in asyncio.all_tasks(loop):
        yield f"Task {task.get_name()}", list(_awaiting(task.get_coro()))


def _awaiting(step: Any) -> Iterator[FrameType]:
    """`Task.get_stack` gives only the outermost frame of a task that waits."""
    while step is not None:
        if type(step).__name__.startswith("async_generator_a"):  # which has no attribute for its generator
            step = next(filter(inspect.isasyncgen, gc.get_referents(step)), None)
        if frame := _first_of(step, "cr_frame", "ag_frame", "gi_frame"):
            yield frame
        step = _first_of(step, "cr_await", "ag_await", "gi_yieldfrom")


def _first_of(step: object, *names: str) -> Any:
    return next((getattr(step, name) for name in names if hasattr(step, name)), None)


def _is_machinery(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_MACHINERY)


def _call_in(frames: list[FrameType]) -> WorkerCall | None:
    found = (frame.f_locals.get("call") for frame in frames if frame.f_code.co_filename.startswith(_HERE))
    return next((call for call in found if isinstance(call, WorkerCall)), None)
