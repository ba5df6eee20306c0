"""What a service writes reaches its caller: whole, once, and before the result."""

import asyncio
import re

import pytest

import aiokt as kt
from support.callers import run_script
from support.mischief import Talker

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def talker(backend):
    return await kt.cls(Talker).to_async(kt.Compute(cpus="10m"))


@pytest.fixture
def printed(capsys):
    """Gives the service's lines since it was last asked."""
    return lambda: re.findall(r"^\([\w-]+\) (.*)$", capsys.readouterr().out, re.MULTILINE)


async def test_lines_stream_during_a_launch(backend, printed):
    await kt.cls(Talker, name="launched").to_async(kt.Compute(cpus="10m"))
    assert printed().count("constructing") == 1


async def test_every_way_of_writing(talker, printed):
    await talker.every_way()
    lines = printed()
    assert re.fullmatch(r"[\d\- :,]+ \| INFO \| logged", lines.pop(3))
    assert lines == ["print é", "stderr", "bytes \ufffd", "from C", "from a child", "from a thread"]


async def test_many_lines_arrive_in_order_before_the_result(talker, printed):
    await talker.count(20_000)
    assert printed() == [str(n) for n in range(20_000)]


@pytest.mark.parametrize(("then", "error"), [("raise", ValueError), ("crash", kt.WorkerCrashed)])
async def test_an_unfinished_line_arrives_before_a_failure(talker, printed, then, error):
    with pytest.raises(error):
        await talker.say("last words", end="", then=then)
    assert printed() == ["last words"]
    await talker.say("next")
    assert printed() == ["next"]


async def test_a_client_that_exits_at_once_shows_an_unfinished_line(talker, tmp_path):
    script = f"import aiokt as kt; kt.Cls.from_name({talker.service_name!r}).say('no newline', end='')"
    assert run_script(tmp_path, {"main.py": script}).stdout.count("no newline") == 1


async def test_a_caller_hears_only_its_own_call(talker, printed):
    await asyncio.gather(talker.in_halves("mine"), talker.in_halves.options(stream_logs=False)("theirs"))
    assert printed() == ["mine mine"]


async def test_lines_arrive_while_the_loop_is_blocked(talker, printed):
    path = (await talker.compute.run_bash_async("echo $PWD/go"))[0][1].strip()
    call, lines = asyncio.create_task(talker.block_until_file(path)), []
    while not lines:
        await asyncio.wait([call], timeout=0.02)
        lines = printed()
    await talker.compute.run_bash_async(f"touch {path}")
    await call
    assert lines == ["blocking"]


async def test_the_services_log_has_the_lines_with_their_request(talker):
    await talker.say.options(stream_logs=False, request_id="wanted")("for the record")
    async with kt.AsyncClient() as client:
        lines = [line async for line in client.logs(talker.service_name, follow=False, tail=5)]
    assert [line.request_id for line in lines if line.text == "for the record"] == ["wanted"]


async def test_an_overlong_line_is_cut_and_says_so(talker, printed):
    await talker.say("é" * 1_000_000, "after")
    long, after = printed()
    assert re.fullmatch(r"é+ \[aiokt cut \d+ more bytes from this line\]", long)
    assert after == "after"


async def test_every_line_of_a_flood_is_shown_or_counted(talker, printed):
    await talker.flood()
    lines = printed()
    dropped = sum(int(line.split()[2]) for line in lines if line.startswith("[aiokt dropped"))
    assert dropped > 0
    assert lines.count("y") + dropped == 3_000_000


async def test_the_users_own_logging_set_up_wins(backend, printed):
    def configured():
        import logging

        logging.basicConfig(level="DEBUG", format="<%(message)s>")
        logging.getLogger("mine").debug("detail")

    remote = await kt.fn(configured, name="launched").to_async(kt.Compute(cpus="10m"), stream_logs=False)
    await remote.options(stream_logs=True)()
    assert printed() == ["<detail>"]
