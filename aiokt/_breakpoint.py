"""`kt.deep_breakpoint()`, kubetorch's name for `breakpoint()`."""

import sys
from collections.abc import Callable
from types import FrameType


def _stop_locally(frame: FrameType) -> None:
    import pdb

    pdb.Pdb().set_trace(frame)


stop_in: Callable[[FrameType], None] = _stop_locally  # a worker puts its own here


def deep_breakpoint(debug_port: int | None = None) -> None:
    """Open pdb here, in the terminal of whoever made the running call."""
    if debug_port is not None:
        print("aiokt: debug_port is not used: the debugger opens in the caller's terminal", file=sys.stderr)
    stop_in(sys._getframe(1))
