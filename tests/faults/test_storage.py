"""A full disk, and a kill in the middle of a write."""

import collections
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from aiokt.wire.storage.blobs import BlobStore, digest_of
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.stores import open_jobs
from support.faults import full_disk, writer


def on_small_disk(directory, *command):
    """The mount is private to the command, and goes with it."""
    script = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    return subprocess.run(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script, directory, *command],
        env=os.environ | {"AIOKT_HOME": str(directory)},
        cwd=directory.parent,
        capture_output=True,
        text=True,
    )


def test_a_full_disk_refuses_changes_and_loses_nothing(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or on_small_disk(disk, "true").returncode:
        pytest.skip("this user may not mount a tmpfs")
    done = on_small_disk(disk, sys.executable, shutil.copy(full_disk.__file__, tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    start, *refusals = done.stdout.splitlines()
    assert "No space left on device" in start
    assert len(refusals) == 4
    assert all("is full" in line for line in refusals), refusals


def write_until_killed(root, first, count):
    accepted = collections.defaultdict(list)
    command = [sys.executable, writer.__file__, root, str(first)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for kind, number in map(str.split, process.stdout):
            accepted[kind].append(int(number))
            if len(accepted) == 3 and (count := count - 1) == 0:
                process.kill()
    assert process.returncode == -signal.SIGKILL
    return accepted


@pytest.mark.anyio
async def test_a_kill_in_mid_write_loses_nothing_that_was_accepted(tmp_path):
    chance = random.Random(0)
    for first in range(0, 400_000, 100_000):
        accepted = write_until_killed(tmp_path, first, chance.randint(1, 20))

        last = accepted["record"][-1]
        assert (tmp_path / "record").read_bytes() in (writer.content(last), writer.content(last + 1))

        digests = [digest_of(writer.content(number)) for number in accepted["blob"]]
        assert BlobStore(tmp_path / "blobs").missing(digests) == []
        assert all(
            digest_of(path.read_bytes()) == path.name for path in (tmp_path / "blobs/sha256").iterdir()
        )

        store = open_jobs(GatewaySettings(tmp_path))
        queued, unfinished, _ = await store.upcoming(writer.KEY, 100_000, {})
        assert unfinished == len(queued)
        assert {int(job.id) for job in queued} >= set(accepted["job"])
        for job in queued:
            assert await store.start(job, "attempt", {}) == writer.content(int(job.id))
            await store.end(job, "succeeded", b"")
        await store.aclose()
