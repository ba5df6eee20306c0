import subprocess
import sys

import pytest

import aiokt as kt
from support.callers import callees  # noqa: F401


@pytest.fixture
async def client(backend):
    async with kt.AsyncClient() as client:
        yield client


@pytest.fixture
def command(backend):
    """Runs `kt`, as a module, with some words, and gives what it printed."""
    return lambda *words: subprocess.check_output([sys.executable, "-m", "aiokt.cli", *words], text=True)
