"""Whoever owns a task hears how it ends."""

import asyncio

import anyio
import pytest

from aiokt._tasks import StandaloneTask, task_group
from support.callers import python

pytestmark = pytest.mark.anyio


async def crash():
    raise KeyError("crashed")


async def test_a_group_raises_a_crash_as_its_own_class():
    with pytest.raises(KeyError, match="crashed"):
        async with task_group() as tasks:
            tasks.start_soon(crash)
            await anyio.sleep_forever()


async def test_the_owner_hears_of_a_crash_once():
    heard = []
    await (task := StandaloneTask(crash, heard.append, "test"))
    task.stop()
    assert [type(error) for error in heard] == [KeyError]


async def test_work_that_is_stopped_at_once_never_starts():
    started = []

    async def work():
        started.append(True)

    (task := StandaloneTask(work, lambda _: None, "test")).stop()
    await task
    assert not started


@pytest.mark.parametrize(("how", "expected"), [("stop", [None, "unwound"]), ("cancel", ["unwound", None])])
async def test_the_owner_hears_once_of_the_end_and_at_once_if_it_stops_the_task(how, expected):
    events, started = [], asyncio.Event()

    async def work():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            events.append("unwound")

    task = StandaloneTask(work, events.append, "test")
    await started.wait()
    getattr(task, how)()
    await asyncio.wait([task])
    assert events == expected


async def test_a_timeout_inside_the_work_is_not_its_end():
    events = []

    async def work():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await anyio.sleep_forever()
        events.append("went on")

    await asyncio.wait([StandaloneTask(work, events.append, "test")])
    assert events == ["went on", None]


@pytest.mark.parametrize("last", ["task.abandon()", "pass"])
def test_a_loop_that_closes_under_a_task_prints_nothing(tmp_path, last):
    source = f"""
        import asyncio
        from aiokt._tasks import StandaloneTask

        async def start():
            task = StandaloneTask(asyncio.Event().wait, print, "test")
            await asyncio.sleep(0)
            return task

        loop = asyncio.new_event_loop()
        task = loop.run_until_complete(start())
        loop.close()
        {last}
        """
    done = python(tmp_path, source)
    assert done.stdout + done.stderr == ""


def test_a_callback_can_start_work_where_sniffio_is_installed(tmp_path):
    source = """
        import asyncio, sniffio
        from aiokt._tasks import StandaloneTask

        async def main():
            loop = asyncio.get_running_loop()
            ended = loop.create_future()
            loop.set_exception_handler(lambda _, context: ended.set_exception(context["exception"]))
            loop.call_soon(StandaloneTask, lambda: asyncio.sleep(0), ended.set_result, "test")
            print(await ended)

        asyncio.run(main())
        """
    assert python(tmp_path, source).stdout == "None\n"


def test_a_first_use_after_loading_imports_nothing(tmp_path):
    source = """
        import asyncio, sys
        from aiokt._tasks import load_backend, task_group

        async def main():
            await asyncio.to_thread(load_backend)
            before = set(sys.modules)
            async with task_group() as tasks:
                tasks.start_soon(asyncio.sleep, 0)
                with anyio.move_on_after(1), anyio.fail_after(1), anyio.CancelScope():
                    await anyio.sleep(0)
            print(set(sys.modules) - before)

        import anyio
        asyncio.run(main())
        """
    assert python(tmp_path, source).stdout == "set()\n"
