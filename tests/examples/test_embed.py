"""examples/embed, with its real model, on lines of the standard library's documentation."""

import asyncio
import importlib.util
import os
import pydoc_data.topics
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aiokt as kt

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ("huggingface_hub", "onnxruntime", "pyarrow", "tokenizers"))),
        reason="needs the libraries in examples/embed/requirements.txt",
    ),
]


def test_it_resumes_after_being_killed(tmp_path):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    pytest.importorskip("tokenizers", minversion="1")
    lines = pydoc_data.topics.topics["types"].splitlines()
    texts = ["A cat sat on the mat.", "A kitten is on the rug.", "Interest rates rose.", *lines[:637]]
    pq.write_table(pa.table({"text": texts}), source := tmp_path / "lines.parquet")
    shutil.copytree(Path(__file__).parents[2] / "examples" / "embed", project := tmp_path / "project")
    command = [sys.executable, "embed.py", source, "text", destination := tmp_path / "embedded.parquet"]
    os.mkfifo(obstacle := tmp_path / "embedded.parquet.partial")  # so that the first run cannot finish

    async def items_run(client):
        return sum([line.text == "embedded 64 rows" async for line in client.logs("embedder", tail=None)])

    with kt.testing.gateway() as client:
        with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as first:
            try:
                assert any("of the 10 items" in line for line in first.stdout)
            finally:
                first.kill()
        obstacle.unlink()
        subprocess.run(command, cwd=project, check=True)
        assert asyncio.run(items_run(client)) == 10

    table = pq.read_table(destination)
    cat, kitten, rates = np.array(table["embedding"].to_pylist()[:3])
    assert table["text"].to_pylist() == texts
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
