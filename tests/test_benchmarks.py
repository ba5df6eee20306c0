"""The benchmarks still run. What they measure is not judged here."""

import json
from pathlib import Path
from xml.etree import ElementTree

from support.callers import run_script

REPOSITORY = Path(__file__).parents[1]


def test_a_run_writes_its_table_its_figures_and_its_chart(tmp_path):
    choice = "--quick --rows latency --systems aiokt,sockets"
    run_script(REPOSITORY, {}, "-m", "benchmarks", "local", *choice.split(), "--out", tmp_path)
    run = json.loads((tmp_path / "local.json").read_text())
    assert [each["system"] for each in run["summary"]["latency"]] == ["aiokt", "sockets"]
    assert "| One call at a time, p50 | aiokt |" in (tmp_path / "local.md").read_text(encoding="utf-8")
    assert '"One call at a time, p50",ms,aiokt,' in (tmp_path / "local.csv").read_text(encoding="utf-8")
    assert "Bare sockets (the floor)" in ElementTree.parse(tmp_path / "local.svg").getroot().itertext()


def test_those_that_run_by_themselves_find_the_private_names_that_they_use():
    names = "batch, dashboard, durable, fanout, keys, model_serving, pool, queueing, scale, serving"
    names += ", shared_gateway, soak, spreading"
    run_script(REPOSITORY, {}, "-c", f"from benchmarks import {names}")
