"""What the relay between gateways costs, and the gateways' CPU for a call as their number grows.

It installs into new namespaces, on a database and a bucket that must be unused, and needs kubectl.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiokt as kt
from aiokt._cluster.api import ClusterApi
from aiokt.wire.schema.shards import shard_of
from benchmarks import gateway_load
from benchmarks.cluster import using_scratch_installation

_SERVICES = [f"echo-{number}" for number in range(4)]
_MOST_GATEWAYS = 4
_IN_FLIGHT = 25, 400  # for each service
_CPU = (
    "import os; print(sum(map(int, open('/proc/1/stat').read().split()[13:15])) / os.sysconf('SC_CLK_TCK'))"
)

Load = Callable[[], Awaitable[int]]  # gives how many calls it made


def gateway_addresses() -> dict[str, str]:
    """Their addresses, by name."""
    home, selector = kt.config.install_namespace, "aiokt.dev/kind=gateway"
    pods = ClusterApi.configured().items("Pod", home, labelSelector=selector)
    return {pod["metadata"]["name"]: pod["status"]["podIP"] for pod in pods}


def _cpu_seconds(names: list[str]) -> float:
    place = ["--kubeconfig", str(kt.config.kubeconfig), "--namespace", kt.config.install_namespace]
    commands = (["kubectl", *place, "exec", name, "--", "python", "-S", "-c", _CPU] for name in names)
    return sum(float(subprocess.check_output(command)) for command in commands)


async def _microseconds_each(names: list[str], loads: list[Load]) -> float:
    """Of CPU, in all the gateways together."""
    before = await asyncio.to_thread(_cpu_seconds, names)
    calls = sum([await load() for load in loads])
    return 1e6 * (await asyncio.to_thread(_cpu_seconds, names) - before) / calls


async def grow_to(count: int, client: kt.AsyncClient) -> list[str]:
    """Gives the owner of each shard, once they are shared out."""
    command = [Path(sys.executable).with_name("kt"), "install", "--gateways", str(count)]
    await asyncio.to_thread(subprocess.run, command, stdout=sys.stderr, check=True)
    async with asyncio.timeout(60):
        while True:
            report = await client._operate("gateways", {})
            shares = [gateway["shards"] for gateway in report["gateways"]]
            if (
                len(shares) == count
                and sum(shares) == len(report["owners"])
                and max(shares) - min(shares) <= 1
            ):
                return list(report["owners"])
            await asyncio.sleep(0.2)


async def _measure(seconds: float, rounds: int) -> None:
    async with kt.AsyncClient() as client:
        targets = [kt.cls(gateway_load.Driver), *(kt.fn(gateway_load.echo, name=name) for name in _SERVICES)]
        deploys = (
            each.to_async(kt.Compute(cpus="100m"), client=client, stream_logs=False) for each in targets
        )
        driver, *_ = await asyncio.gather(*deploys)
        print(
            "| Gateways | Calls relayed | "
            + " | ".join(f"µs a call, {n} in flight" for n in _IN_FLIGHT)
            + " |"
        )
        print("|--:" * (2 + len(_IN_FLIGHT)) + "|")
        alone: dict[int, float] = {}
        for count in range(1, _MOST_GATEWAYS + 1):
            owners, gateways = await grow_to(count, client), await asyncio.to_thread(gateway_addresses)
            cells = [str(count), f"{1 - 1 / count:.0%}"]
            for each in _IN_FLIGHT:
                loads = [
                    partial(driver.call, host, _SERVICES, each, seconds / count) for host in gateways.values()
                ]
                costs = [await _microseconds_each(list(gateways), loads) for _ in range(rounds + 1)]
                cost = statistics.median(costs[1:])  # the first makes the sessions
                cells.append(f"{cost:.1f} ({cost / alone.setdefault(each, cost):.2f}x)")
            print(f"| {' | '.join(cells)} |", flush=True)

        owner = owners[shard_of(client.namespace, _SERVICES[0])]
        other = next(name for name in gateways if name != owner)
        print("\n| Gateways' CPU for each, µs | At the owner | Through another | Ratio |\n|---|--:|--:|--:|")
        for title, load, in_flight in [
            ("Python call, 100 in flight", driver.call, 100),
            ("Python call, one at a time", driver.call, 1),
            ("HTTP call, 32 in flight", driver.post, 32),
        ]:
            costs_by_way: dict[str, list[float]] = {owner: [], other: []}
            for name in [owner, other] * rounds:
                through = partial(load, gateways[name], _SERVICES[:1], in_flight, seconds)
                costs_by_way[name].append(await _microseconds_each([owner, other], [through]))
            direct, relayed = map(statistics.median, costs_by_way.values())
            print(f"| {title} | {direct:.1f} | {relayed:.1f} | {relayed / direct:.2f}x |", flush=True)
        direct, relayed = [
            1e3 * seconds / await driver.call(gateways[name], _SERVICES[:1], 1, seconds)
            for name in (owner, other)
        ]
        print(
            f"\nOne call at a time takes {direct:.2f} ms at the owner, and {relayed:.2f} ms through another."
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateways", description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--state-env", type=Path, required=True, help="as for `kt install --state-secret`")
    parser.add_argument("--seconds", type=float, default=3.0, help="of load in each round")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown")
    options = parser.parse_args()
    with using_scratch_installation(options.kubeconfig, options.state_env):
        asyncio.run(_measure(options.seconds, options.rounds))


if __name__ == "__main__":
    main()
