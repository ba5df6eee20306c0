"""`python -m benchmarks install | local | cluster`."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import harness, peers, report
from benchmarks.cluster import scratch_installation
from benchmarks.rows import CLUSTER_SYSTEMS, LOCAL_SYSTEMS, QUICK, ROWS, SLOW_ROWS, SYSTEMS, Scale


def main() -> None:
    options = _parser().parse_args()
    if options.step == "install":
        for peer in options.peers:
            peers.install(peer)
        return

    scale = QUICK if options.quick else Scale()
    scale = replace(scale, files=options.files or scale.files)
    wanted = set(options.rows or ROWS.keys() - set(SLOW_ROWS if options.quick else ()))
    rows = [row for row in ROWS if row in wanted or (row == "gather" and "gateway-peak" in wanted)]
    if options.step == "cluster":
        systems = options.systems or list(CLUSTER_SYSTEMS)
    else:
        systems = options.systems or (["aiokt", "ray-actor"] if options.quick else list(LOCAL_SYSTEMS))
    pythons = {
        system: _python(system, dict(options.peer_python))
        for system in systems
        if any(system in ROWS[row].systems for row in rows)
    }
    if not pythons:
        sys.exit("None of those rows runs on any of those systems")

    repeats = options.repeats or (1 if options.quick else 3)
    run: dict[str, Any] = {"format": 1, "machine": _machine(), "scale": asdict(scale), "repeats": repeats}
    with scratch_installation(options.kubeconfig) if options.step == "cluster" else nullcontext({}) as env:
        run |= harness.run(pythons, rows, scale, repeats, env)
    run["summary"] = {row: [each._asdict() for each in report.summarise(run, row)] for row in rows}
    options.out.mkdir(parents=True, exist_ok=True)
    outputs = {"json": json.dumps(run, indent=1), "md": report.table(run)}
    outputs |= {"csv": report.data(run), "svg": report.chart(run)}
    for suffix, text in outputs.items():
        (options.out / f"{options.step}.{suffix}").write_text(text, encoding="utf-8")
    print(f"\n{outputs['md']}\nSaved in {options.out}")
    if run["errors"]:
        sys.exit(f"These rows failed on some system: {', '.join(run['errors'])}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measure aiokt beside its peers."
    )
    steps = parser.add_subparsers(dest="step", required=True)
    install = steps.add_parser("install", help="install each peer into its own environment")
    install.add_argument("--peers", type=_some_of(peers.REQUIREMENTS), default=list(peers.REQUIREMENTS))
    local = steps.add_parser("local", help="measure on this machine")
    cluster = steps.add_parser("cluster", help="measure aiokt on a cluster, in namespaces of its own")
    cluster.add_argument("--kubeconfig", type=Path, required=True)
    for step, systems in (local, LOCAL_SYSTEMS), (cluster, CLUSTER_SYSTEMS):
        add = step.add_argument
        add("--rows", type=_some_of(ROWS), help=f"with commas between: {', '.join(ROWS)}")
        add("--systems", type=_some_of(systems), help=f"with commas between: {', '.join(systems)}")
        add("--repeats", type=_positive, help="default: 3")
        add("--files", type=_positive, help="in the project that is redeployed; default: 1000")
        add("--quick", action="store_true", help="the main rows, once, beside a Ray actor")
        add("--out", type=Path, default=Path(__file__).parent / "results", help="for table, JSON and chart")
        add("--peer-python", type=_peer_python, action="append", default=[], metavar="NAME=PATH")
    return parser


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def _peer_python(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if name not in peers.REQUIREMENTS or not path:
        raise argparse.ArgumentTypeError(
            f"expected NAME=PATH, with NAME from {', '.join(peers.REQUIREMENTS)}"
        )
    return name, os.path.abspath(path)


def _python(system: str, given: dict[str, str]) -> str:
    peer = SYSTEMS[system].environment
    path = sys.executable if peer is None else given.get(peer) or str(peers.python(peer))
    if not os.path.isfile(path):
        sys.exit(f"{system} needs {path}: run `python -m benchmarks install --peers {peer}`")
    return path


def _machine() -> dict[str, object]:
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
        "load_at_start": os.getloadavg()[0],
    }


if __name__ == "__main__":
    main()
