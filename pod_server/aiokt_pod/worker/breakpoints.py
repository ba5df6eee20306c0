"""`breakpoint()` and `pdb=True` in a worker: a debugger if the caller has a terminal, else a warning."""

import copy
import inspect
import os
import socket
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from aiokt import _breakpoint
from aiokt._context import current
from aiokt_pod.worker.methods import TargetMethods, body_of
from aiokt_pod.worker.skipping import warn_skipped

if TYPE_CHECKING:
    from aiokt_pod.worker.call import WorkerCall

_debug_socket: socket.socket


def install(debug_socket: int) -> None:
    global _debug_socket
    os.set_inheritable(debug_socket, False)
    _debug_socket = socket.socket(fileno=debug_socket)
    sys.breakpointhook = _on_breakpoint
    _breakpoint.stop_in = _stop_in


def _on_breakpoint(*args: Any, **kwargs: Any) -> Any:
    if os.environ.get("PYTHONBREAKPOINT"):
        return sys.__breakpointhook__(*args, **kwargs)
    return _stop_in(sys._getframe(1))


def _stop_in(frame: FrameType) -> None:
    call = cast("WorkerCall | None", current.get())
    if obstacle := _obstacle(call):
        warn_skipped(f"the breakpoint at {frame.f_code.co_filename}:{frame.f_lineno}", obstacle)
        return
    from aiokt_pod.worker.debugger import debugger_for

    assert call is not None
    debugger_for(call, _debug_socket).set_trace(frame)


def _obstacle(call: "WorkerCall | None") -> str | None:
    if call is None or call.ended:
        return "this code runs outside any one call"
    if "terminal" not in call.options:
        return "the caller has no terminal, or no token of scope deploy"
    return None


def stopping_at_first_line(offer: TargetMethods, call: "WorkerCall") -> TargetMethods:
    code = getattr(inspect.unwrap(body_of(offer.function)), "__code__", None)
    obstacle = _obstacle(call)
    if code is None or getattr(offer.function, "__aiokt_batched__", False):
        obstacle = "the target is batched, or not written in Python"
    if obstacle:
        warn_skipped("pdb=True", obstacle)
        return offer

    def watch(frame: FrameType, event: str, _: Any) -> Any:
        if call.ended:
            sys.settrace(None)
        elif frame.f_code is code and current.get() is call:
            sys.settrace(None)
            _stop_in(frame)
            return frame.f_trace
        return None

    def function(*args: Any, **kwargs: Any) -> Any:
        sys.settrace(watch)  # which outlasts this, since a coroutine or a generator begins later
        return offer.function(*args, **kwargs)

    stopping = copy.copy(offer)
    stopping.function, stopping.convert = function, offer.convert
    return stopping
