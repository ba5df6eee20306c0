"""`python -m aiokt_pod`: run a pod server."""

import asyncio
import gc
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiokt_pod.settings import PodSettings

# Calls in flight are no garbage, yet at the default of 700 the collector scans them again and again.
_YOUNG_OBJECTS = 20_000


def main() -> None:
    if os.getpid() == 1 and (server := os.fork()):
        sys.exit(_act_as_init(server))

    gc.disable()  # importing makes much to scan, and no garbage
    # Late, so that the init process stays small.
    from aiokt_pod.loops import new_loop
    from aiokt_pod.settings import PodSettings

    logging.basicConfig(format="%(asctime)s | %(levelname)s | %(message)s")
    try:
        settings = PodSettings.take_from(os.environ)
    except ValueError as error:
        sys.exit(f"aiokt_pod: {error}")
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(_serve(settings))


async def _serve(settings: "PodSettings") -> None:
    from aiokt_pod.logs.publisher import LogPublisher
    from aiokt_pod.supervisor.process import Interpreter, WorkerSpawner

    logs = LogPublisher()
    # A task that crashes ends the process, and the backend starts another.
    async with asyncio.TaskGroup() as tasks:
        spawner = WorkerSpawner(logs, settings.name, tasks)
        # Most services need no other interpreter, and this one starts while the server is imported.
        spawner.keep_spare(Interpreter(sys.executable, settings.likeliest_worker_env(os.environ)))

        from aiokt_pod.server import Server

        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        gc.enable()
        await Server(settings, logs, spawner, tasks).run()


def _act_as_init(server: int) -> int:
    """Reap orphans in a process of its own, which cannot take an exit code that the server waits for."""
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda received, _: os.kill(server, received))
    while True:
        child, status = os.wait()
        if child == server:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


if __name__ == "__main__":
    main()
