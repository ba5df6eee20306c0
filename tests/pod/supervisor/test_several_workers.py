"""A real pod with more than one worker: sharing out calls, and fanning them out to ranks."""

import pytest

from aiokt.wire.errors import WorkerCrashed
from support.pods import MANAGED, NAME, result

pytestmark = pytest.mark.anyio

GANG = tuple({"RANK": str(rank), "WORLD_SIZE": "4"} for rank in (2, 3))


async def test_calls_go_to_the_least_loaded_worker(pod, tmp_path):
    await pod.deploy(MANAGED, "Model", processes=({}, {}))
    running = pod.start("until", str(tmp_path / "go"))
    [free] = {await pod.call("pid") for _ in range(5)}
    (tmp_path / "go").touch()
    assert (await result(running))[0] != free


async def test_lanes_reach_every_rank_and_failures_name_theirs(pod):
    source = """
        import asyncio, os
        from aiokt._context import context
        async def f(fault):
            print("hello")
            if fault and context().rank == 2:
                await asyncio.Event().wait()
            if fault == "crash":
                os._exit(7)
            return 1 / 0 if fault else (os.environ["RANK"], context().world_size)
    """
    await pod.deploy(source, "f", processes=GANG)
    request, sources = pod.start("", None, lanes=2, logs=1), []
    request.on_log = lambda source, _: sources.append(source)
    assert await result(request) == {2: ("2", 4), 3: ("3", 4)}
    assert sorted(sources) == [f"{NAME} rank 2", f"{NAME} rank 3"]
    assert sorted(rank for _, rank, _, _ in pod.lines) == [2, 3]
    with pytest.raises(ZeroDivisionError, match="rank 3"):
        await pod.call("", "raise", lanes=2)
    with pytest.raises(WorkerCrashed, match=r"rank 3 .* exited with code 7"):
        await pod.call("", "crash", lanes=2)
    await pod.until(lambda: pod.state.workers == 2)
    assert len(await pod.call("", None, lanes=2)) == 2
