"""examples/ddp, with a pod killed while it trains."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import aiokt as kt
from aiokt._client.connection.local import gateway_status

pytestmark = [
    pytest.mark.early,
    pytest.mark.timeout(400),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
]


def test_it_resumes_after_a_pod_is_killed_and_matches_one_process():
    command, directory = (
        [sys.executable, "train.py", "--steps=50"],
        Path(__file__).parents[2] / "examples" / "ddp",
    )
    with (
        kt.testing.gateway(),
        subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as run,
    ):
        assert any(line.startswith("step 12 ") for line in run.stdout)
        psutil.Process(gateway_status(kt.config.home)["pid"]).children()[-1].kill()
        rest = run.stdout.read()
        assert run.wait() == 0, rest
    resumed = re.search(r"resuming after WorkerMembershipChanged.* left.*\n(?:.*\n)*?step (\d+) ", rest)
    assert resumed, rest
    assert int(resumed[1]) in range(10, 50, 10)
    assert "the weights of all 4 ranks match" in rest
