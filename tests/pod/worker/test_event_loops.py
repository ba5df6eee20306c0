"""Which loop a real pod's worker runs on."""

import sys

import pytest

pytestmark = pytest.mark.anyio

WHICH = "async def f(x): return type(asyncio.get_running_loop()).__module__, x"
STANDARD = "asyncio.unix_events"


async def test_only_code_that_needs_the_standard_loop_runs_on_it(pod):
    # What that library's `apply` demands.
    files = {"nest_asyncio.py": "from asyncio import *\nassert isinstance(get_event_loop(), BaseEventLoop)"}
    for source, env, expected in [
        ("asyncio.run(asyncio.sleep(0))", {}, "uvloop"),
        ("import nest_asyncio", {}, STANDARD),
        ("", {"AIOKT_STANDARD_LOOP": "1"}, STANDARD),
    ]:
        await pod.deploy(f"import asyncio\n{source}\n{WHICH}", "f", files=files, env=env)
        assert await pod.call("", bytes(500_000)) == (expected, bytes(500_000))

    source = """
        import asyncio
        task = asyncio.get_event_loop().create_task(asyncio.sleep(0, "ran"))
        async def f(): return await task
    """
    await pod.deploy(source, "f")
    assert await pod.call("") == "ran"


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="a plain program is given no loop either")
async def test_a_sync_call_has_a_loop_to_run(pod):
    source = "from asyncio import *\ndef f(): return get_event_loop().run_until_complete(sleep(0, 1))"
    for threads in 1, 2:
        await pod.deploy(source, "f", threads=threads)
        assert await pod.call("") == 1
