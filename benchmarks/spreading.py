"""One value from one pod to many: who sends how much, and what the loss of a pod in the middle costs.

It installs into new namespaces, and needs kubectl. Bytes are counted at each pod's network interface.
"""

import argparse
import asyncio
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import aiokt as kt
from aiokt._cluster.api import ClusterApi
from benchmarks.cluster import scratch_installation
from benchmarks.loads import expect

_COUNTERS = "/sys/class/net/eth0/statistics"


def _kubectl(namespace: str, *words: str) -> str:
    place = ["--kubeconfig", str(kt.config.kubeconfig), "--namespace", namespace]
    return subprocess.check_output(["kubectl", *place, *words], text=True)


def _counted(namespace: str, pod: str, direction: str) -> int:
    return int(_kubectl(namespace, "exec", pod, "--", "cat", f"{_COUNTERS}/{direction}_bytes"))


def _gateway_bytes() -> int:
    home = kt.config.install_namespace
    pods = ClusterApi.configured().items("Pod", home, labelSelector="aiokt.dev/kind=gateway")
    return sum(_counted(home, pod["metadata"]["name"], way) for pod in pods for way in ("rx", "tx"))


async def _spread(maker: Any, readers: list[Any], size: int, *, kill: bool) -> str:
    """With `kill`, the first reader is killed once it has passed a tenth of the value on."""
    ref = await maker.make.options(by_ref=True)(size)
    expected, source, namespace = await maker.checksum(ref), ref._state["replica"], kt.config.namespace
    first = readers[0]._options.replica
    gateway, sent, passed_on = await asyncio.gather(
        asyncio.to_thread(_gateway_bytes),
        *(asyncio.to_thread(_counted, namespace, pod, "tx") for pod in (source, first)),
    )
    start = time.perf_counter()
    reading = [asyncio.create_task(readers[0].checksum(ref))]
    await asyncio.sleep(0.5 if kill else 0)  # so that it is the first in the tree, and has two children
    reading += [asyncio.create_task(reader.checksum(ref)) for reader in readers[1:]]
    if kill:
        while await asyncio.to_thread(_counted, namespace, first, "tx") - passed_on < size // 10:
            if all(each.done() for each in reading):
                raise RuntimeError("the transfer ended before its pod could be killed; try a larger value")
        reading.pop(0).cancel()
        await asyncio.to_thread(_kubectl, namespace, "exec", first, "--", "sh", "-c", "kill -9 -1")
    expect(await asyncio.gather(*reading), [expected] * len(reading))
    seconds = time.perf_counter() - start
    through_gateway = await asyncio.to_thread(_gateway_bytes) - gateway
    copies = (await asyncio.to_thread(_counted, namespace, source, "tx") - sent) / size
    await ref.delete_async()
    case = "One pod killed as it passes it on" if kill else "Undisturbed"
    return f"| {case} | {seconds:.1f} | {through_gateway / size:.3%} | {copies:.2f} |"


async def _measure(target: Any, pods: int, size: int) -> None:
    maker, reader = await asyncio.gather(
        kt.cls(target.Holder, name="maker").to_async(kt.Compute(cpus="10m")),
        kt.cls(target.Holder, name="reader").to_async(kt.Compute(cpus="10m", replicas=pods)),
    )
    readers = [reader.options(replica=name) for name in await reader.checksum.broadcast([])]
    print(
        f"| {size >> 20:,} MiB to {pods} pods | Seconds | Through the gateway | Copies sent by the source |"
    )
    print("|---|--:|--:|--:|")
    for kill in False, True:
        print(await _spread(maker, readers, size, kill=kill), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--state-env", type=Path, help="use the database and the bucket that it names")
    parser.add_argument("--pods", type=int, default=8)
    parser.add_argument("--mib", type=int, default=1024)
    options = parser.parse_args()
    with (
        scratch_installation(options.kubeconfig, options.state_env) as settings,
        tempfile.TemporaryDirectory(prefix="bench-") as scratch,
    ):
        os.environ |= settings | {"AIOKT_HOME": f"{scratch}/home"}
        shutil.copy(Path(__file__).with_name("spreading_target.py"), scratch)
        sys.path.append(scratch)
        asyncio.run(_measure(importlib.import_module("spreading_target"), options.pods, options.mib << 20))


if __name__ == "__main__":
    main()
