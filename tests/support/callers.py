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
from support.trees import write_tree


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


def python(directory, source, *, name="script.py", **options):
    """Run `source` as the script `name`, or from standard input if that is None."""
    if name:
        return run_script(directory, {name: source}, name, **options)
    return run_script(directory, {}, "-", typed=textwrap.dedent(source), **options)


def run_script(directory, files, *arguments, typed="", check=True, timeout=150, **options):
    """Write `files`, and run main.py (or Python with `arguments`) among them."""
    write_tree(directory, {name: textwrap.dedent(text) for name, text in files.items()})
    done = subprocess.run(
        [sys.executable, "-B", "-W", "default::RuntimeWarning", *(arguments or ["main.py"])],
        input=typed,
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


async def session_of(handle):
    return await handle._service.client._session(handle.namespace, handle.service_name)


async def service_names():
    async with kt.AsyncClient() as client:
        return {status.name for status in await client.services()}
