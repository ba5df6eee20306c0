"""What a pod reports of its CPU and memory."""

import os

import pytest

from aiokt_pod.usage import _from_proc, _from_ps
from support.pods import running_pod

pytestmark = pytest.mark.anyio


async def test_usage_counts_the_workers(tmp_path):
    prelude = "import aiokt_pod.server; aiokt_pod.server._USAGE_INTERVAL = 0.1"
    async with running_pod(tmp_path, prelude) as pod:
        await pod.deploy("held = b'x' * 200_000_000\ndef f(): pass", "f")
        await pod.until(lambda: pod.usage and pod.usage[-1]["memory"] > 200_000_000)


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs /proc")
def test_ps_agrees_with_proc():
    [(seconds, memory)] = _from_ps([os.getpid()])
    exact_seconds, exact_memory = next(_from_proc([os.getpid()]))
    assert seconds <= exact_seconds
    assert memory == pytest.approx(exact_memory, rel=0.2)
