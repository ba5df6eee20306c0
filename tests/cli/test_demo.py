"""`kt demo`."""

import re
import signal

import psutil
import pytest


@pytest.fixture
def scratch(tmp_path):
    """For TMPDIR."""
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def leftovers(directory):
    """Its files, and the processes whose environment names one."""
    found = [path.name for path in directory.iterdir()]
    for process in psutil.process_iter(["environ", "cmdline"]):
        if any(f"{directory}/" in value for value in (process.info["environ"] or {}).values()):
            found.append(process.info["cmdline"])
    return found


def test_the_demo_shows_everything_ignores_settings_and_leaves_nothing(alone, scratch, tmp_path):
    shown = alone.using(TMPDIR=str(scratch), AIOKT_BACKEND="kubernetes")("demo").stdout
    before, after = re.findall(r"\d+ on (\S+), \d+ on (\S+)", shown)
    assert before == after
    assert re.search(
        r"\d+ branches .*\n\(\S+\) \S+ has \d+ functions.*SyntaxError.* \d+ lines  ", shown, re.S
    )
    assert leftovers(scratch) == []
    assert not (tmp_path / "home").exists()


def test_an_interrupted_demo_leaves_nothing(alone, scratch):
    with alone.using(TMPDIR=str(scratch)).started("demo") as demo:
        next(line for line in demo.stdout if line.startswith("2."))
        demo.send_signal(signal.SIGSTOP)  # or it could finish while we look
        assert len(leftovers(scratch)) > 3
        demo.send_signal(signal.SIGINT)
        demo.send_signal(signal.SIGCONT)
        assert (demo.communicate()[1], demo.returncode) == ("", 130)
    assert leftovers(scratch) == []
