"""An owner for the tasks of gateway parts that run in the test's process."""

import contextlib

from aiokt_gateway.tasks import Tasks, task_group


@contextlib.asynccontextmanager
async def owned_tasks():
    async with task_group() as group:
        yield Tasks(group)
