"""examples/sweep."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aiokt as kt


def test_every_checkpoint_comes_back_and_the_best_fits_the_dataset(tmp_path):
    project, destination = tmp_path / "project", tmp_path / "checkpoints"
    shutil.copytree(Path(__file__).parents[2] / "examples" / "sweep", project)
    with kt.testing.gateway():
        printed = subprocess.check_output([sys.executable, "sweep.py", destination], cwd=project, text=True)
        assert [entry["name"] for entry in kt.ls("sweep")] == ["dataset/"]

    ranking = [line.split(" ", 1) for line in printed.splitlines()]
    assert sorted(Path(path) for _, path in ranking) == sorted(destination.iterdir())
    checkpoints = [json.loads(Path(path).read_text()) for _, path in ranking]
    assert [f"{each['loss']:.4f}" for each in checkpoints] == [loss for loss, _ in ranking]
    assert len(checkpoints) == 4
    assert (checkpoints[0]["slope"], checkpoints[0]["intercept"]) == pytest.approx((3, 1), abs=0.05)
