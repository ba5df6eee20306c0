"""A real pod server whose gateways vanish without a word."""

import asyncio
import signal

import pytest

from aiokt.wire.codecs import plain
from aiokt.wire.schema.resuming import Progress
from support.pods import MANAGED, result, running_pod

pytestmark = pytest.mark.anyio

ATTEMPT = ["client", 1]


async def begin(pod, path):
    await pod.connect(epoch=1, window=120)
    await pod.deploy(MANAGED, "Model")
    pod.start("until", str(path), attempt=ATTEMPT).answer.add_done_callback(lambda lost: lost.exception())
    await pod.printed("waiting")


async def resumed(pod, epoch):
    await pod.connect(epoch=epoch)
    return await result(pod.start("until", attempt=ATTEMPT, resume=plain.pack(Progress().dump())))


async def test_a_client_is_not_given_up_on_while_the_next_gateway_is_away_too(pod, tmp_path):
    await begin(pod, tmp_path / "go")
    await pod.connect(epoch=2, window=120, linger=4)
    await pod.until(lambda: pod.state.holdings.unclaimed)
    pod.dialer.channel.carrier.abort()
    await asyncio.sleep(4.5)  # past the linger, at which nothing must happen
    (tmp_path / "go").touch()
    assert (await resumed(pod, 3))[0] in pod.children()


async def test_a_pod_that_is_told_to_stop_keeps_its_results_for_the_next_gateway(tmp_path):
    async with running_pod(tmp_path, "import aiokt_pod.pod; aiokt_pod.pod._SLOW_CLIENT_TIMEOUT = 0.2") as pod:
        await begin(pod, tmp_path / "go")
        pod.dialer.channel.carrier.abort()
        pod.process.send_signal(signal.SIGTERM)
        (tmp_path / "go").touch()
        while pod.children():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.6)  # past the wait for a slow client, at which nothing must happen
        assert await resumed(pod, 2)
        pod.dialer.caller.note("release", ["client", [1], True])
        assert await pod.exit_code() == 0
