"""What the tests of the client share: deployed targets, scripts, and the client's own tables."""

import copy
import importlib
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import aiokt as kt


def small(**options):
    return kt.Compute(cpus="10m", **options)


@pytest.fixture(scope="session")
def callees(tmp_path_factory):
    """A copy outside the checkout, so that a deploy sends one file."""
    if "callees" not in sys.modules:
        directory = tmp_path_factory.mktemp("callees")
        shutil.copy(Path(__file__).with_name("callees.py"), directory)
        sys.path.append(str(directory))
    return importlib.import_module("callees")


def in_mode(handle, *, awaitable):
    handle = copy.copy(handle)
    handle.async_ = awaitable
    return handle


def python(directory, source, *, name="script.py", check=True, **options):
    """Run `source` as the script `name`, or from standard input if that is None."""
    source = textwrap.dedent(source)
    if name:
        (directory / name).write_text(source)
    done = subprocess.run(
        [sys.executable, "-W", "default::RuntimeWarning", name or "-"],
        input="" if name else source,
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=150,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


async def session_of(handle):
    return await handle._service.client._session(handle.namespace)
