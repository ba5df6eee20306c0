"""examples/batch_job, over files of the standard library."""

import asyncio
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import aiokt as kt


def test_it_resumes_after_being_killed(tmp_path):
    project, source, destination = tmp_path / "project", tmp_path / "source", tmp_path / "compressed"
    shutil.copytree(Path(__file__).parents[2] / "examples" / "batch_job", project)
    encodings = Path(lzma.__file__).with_name("encodings")
    shutil.copytree(encodings, source / "données", ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.name: path.read_bytes() for path in source.rglob("*.py")}
    command = [sys.executable, "compress.py", source, destination]
    # Nobody reads this pipe, so the first run cannot finish before it is killed.
    obstacle = destination / "données" / f"{max(files)}.xz.partial"
    obstacle.parent.mkdir(parents=True)
    os.mkfifo(obstacle)

    with kt.testing.gateway() as client:
        with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as first:
            try:
                assert any(line.endswith(".xz\n") for line in first.stdout)
            finally:
                first.kill()
        obstacle.unlink()
        assert 0 < len(list(destination.rglob("*.xz"))) < len(files)
        subprocess.run(command, cwd=project, check=True, stdout=subprocess.DEVNULL)
        jobs = asyncio.run(client.jobs("compress", limit=1000))

    assert {path.stem: lzma.decompress(path.read_bytes()) for path in destination.rglob("*.py.xz")} == files
    assert [(job.state, job.attempts) for job in jobs] == [("succeeded", 1)] * len(set(files.values()))
