"""Runs one system from start to stop, in that system's own environment, for the harness.

Each message is a line of JSON on the socket named by the first argument. The harness answers every one:
with the plan, with the usage of the system's processes, or with nothing.
"""

import asyncio
import importlib
import json
import socket
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measure import Bench
from benchmarks.rows import Scale

ROW_TIMEOUT = 600.0


async def _drive(say: Callable[[dict[str, Any]], Any]) -> None:
    plan = say({"plan": None})
    module, name = plan["driver"].split(":")
    began = time.perf_counter()  # importing the system's library is part of its start
    system = getattr(importlib.import_module(f"benchmarks.systems.{module}"), name)(Path(plan["project"]))

    def usage(pss: bool = False) -> Any:
        return say({"usage": {"daemons": system.daemons(), "pss": pss}})

    bench = Bench(system, Scale(**plan["scale"]), usage, began)
    await system.start()
    try:
        for row in plan["rows"]:
            try:
                async with asyncio.timeout(ROW_TIMEOUT):
                    say({"row": row, "figures": await bench.measure(row)})
            except Exception as error:
                traceback.print_exc()
                say({"row": row, "error": f"{type(error).__name__}: {error}"})
        say({"version": system.version})
    finally:
        await system.stop()


def main() -> None:
    with socket.socket(fileno=int(sys.argv[1])) as harness, harness.makefile("rw") as lines:
        harness.set_inheritable(False)

        def say(message: dict[str, Any]) -> Any:
            print(json.dumps(message), file=lines, flush=True)
            return json.loads(lines.readline())

        asyncio.run(_drive(say))


if __name__ == "__main__":
    main()
