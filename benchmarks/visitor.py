"""Runs in a pod, to load another service from inside the cluster. Copied as `bench_visitor`."""

import importlib
import time
from typing import Any


async def visit(echo: Any, callers: int, seconds: float) -> Any:
    """The seconds of each call if there is one caller, else calls a second."""
    loads = importlib.import_module("bench_loads")
    await loads.closed_loop(echo, callers, loads.lasting(0.3))
    if callers == 1:
        return await loads.one_at_a_time(echo, loads.lasting(seconds))
    start = time.perf_counter()
    calls = await loads.closed_loop(echo, callers, loads.lasting(seconds))
    return calls / (time.perf_counter() - start)
