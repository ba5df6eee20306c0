"""A large project's later deploys, which do not ask after every file."""

import importlib
import sys

import pytest

import aiokt as kt
from aiokt.wire.storage.blobs import digest_of
from support.trees import write_tree

SOURCE = "def read(path):\n    return open(path).read()\n"


@pytest.mark.anyio
async def test_a_file_that_the_gateway_has_lost_meanwhile_is_sent_again(tmp_path, monkeypatch):
    files = {f"data/{number}": f"file {number}" for number in range(500)}
    write_tree(tmp_path, files | {"pyproject.toml": "", "large_project.py": SOURCE})
    monkeypatch.syspath_prepend(tmp_path)
    read = kt.fn(importlib.import_module("large_project").read)
    monkeypatch.setitem(sys.modules, "large_project", sys.modules.pop("large_project"))
    async with kt.testing.gateway():
        await read.to_async(kt.Compute())
        [lost] = kt.config.home.rglob(digest_of(b"file 7"))
        lost.unlink()
        for edition in "one", "two":
            write_tree(tmp_path, {"data/8": edition})
            remote = await read.to_async(kt.Compute())
            assert (await remote("data/7"), await remote("data/8")) == ("file 7", edition)
        assert lost.exists()
