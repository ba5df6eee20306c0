"""`kt jobs`."""

import pytest

import aiokt
from support.callers import small
from support.chores import Chores
from support.command import Kt


@pytest.fixture(scope="module")
def chores():
    with aiokt.cls(Chores).ephemeral(small()) as handle:
        yield handle


@pytest.fixture
def kt(tmp_path):
    """In the default namespace, where `chores` is."""
    return Kt(tmp_path)


def test_a_job_is_listed_followed_and_cancelled(kt, chores):
    job = chores.wait.spawn("never")
    with kt.started("jobs", "logs", job.id, "--follow") as logs:
        assert logs.stdout.readline() == "waiting at never\n"
        assert (job.id, "running") in [(each["id"], each["state"]) for each in kt.json("jobs", "list")]
        kt.refuses("jobs", "result", job.id, "--timeout", "0", code=6)
        assert "Cancelled" in kt("jobs", "cancel", job.id).stdout
        assert logs.wait() == 0
    assert "cancelled" in kt.refuses("jobs", "result", job.id, code=1)
    kt.refuses("jobs", "result", "nobody", code=3)


@pytest.mark.parametrize(
    ("value", "shown"), [("text", "text\n"), ([1], "[\n  1\n]\n"), ({(1, 2): 3}, '"{(1, 2): 3}"\n')]
)
def test_any_result_can_be_printed(kt, chores, value, shown):
    assert kt("jobs", "result", chores.echo.spawn(value).id).stdout == shown
