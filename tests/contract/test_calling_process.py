"""A caller's process that is interrupted, forks or exits."""

import pytest

import aiokt as kt
from support.callers import python, small


@pytest.fixture(scope="module", autouse=True)
def called(backend, callees):
    """The service that the scripts look up."""
    kt.cls(callees.Kit, name="called").to(small())


def test_an_interrupted_blocking_call_is_cancelled(tmp_path):
    python(
        tmp_path,
        """
        import os, signal, threading
        import aiokt as kt

        kit = kt.cls(name="called")

        def interrupt():
            kit.until("interrupt started")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            kit.hold("interrupt")
        except KeyboardInterrupt:
            kit.until("interrupt cancelled")
        else:
            raise SystemExit("not interrupted")
        """,
    )


def test_a_forked_child_calls_and_leaves_its_parent_alone(tmp_path):
    done = python(
        tmp_path,
        """
        import asyncio, os, sys
        import aiokt as kt
        from aiokt._client.connection.session import _sessions

        kit = kt.cls(name="called")

        async def main():
            before = await kit.request_id(async_=True)
            held = asyncio.create_task(kit.hold("fork", async_=True))
            await kit.until("fork started", async_=True)
            links = [session._link for session in _sessions.values()]
            if (child := os.fork()) == 0:
                assert kit.request_id().split("-")[0] != before.split("-")[0]
                assert asyncio.new_event_loop().run_until_complete(kit.echo(2, async_=True)) == 2
                print("child")
                sys.exit(0)
            os.waitpid(child, 0)
            kit.mark("fork released")
            assert await held == "fork"
            assert len({key[2] for key in _sessions}) == 2  # loops
            assert [session._link for session in _sessions.values()] == links
            print("parent", flush=True)
            os._exit(0)  # asyncio's own wake-up pipe does not survive a child that unwinds `asyncio.run`

        asyncio.run(main())
        """,
    )
    assert done.stdout == "child\nparent\n", done.stderr


def test_a_process_ends_quietly_however_it_treats_its_loops(tmp_path):
    done = python(
        tmp_path,
        """
        import asyncio, atexit, gc, os
        import aiokt as kt

        atexit.register(lambda: print(kt.cls(name="called").echo("at exit")))
        kit = kt.cls(name="called")
        for _ in range(20):
            loop = asyncio.new_event_loop()
            loop.run_until_complete(kit.echo(async_=True))
            loop.close()
        gc.collect()
        assert len(os.listdir("/dev/fd")) < 20
        for close in (True, False):
            loop = asyncio.new_event_loop()
            print(loop.run_until_complete(kit.echo(close, async_=True)))
            if close:
                loop.close()
        """,
    )
    assert (done.stdout, done.stderr) == ("True\nFalse\nat exit\n", "")
