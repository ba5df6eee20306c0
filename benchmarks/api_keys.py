"""One API key floods three gateways. How many of its calls get in, and what happens to another key's latency.

It installs into new namespaces, on a database and a bucket that must be unused.
"""

import argparse
import asyncio
import statistics
from pathlib import Path

import aiokt as kt
from aiokt.wire.schema.shards import shard_of
from benchmarks import gateway_load
from benchmarks.cluster import using_scratch_installation
from benchmarks.gateways import gateway_addresses, grow_to

_LIMIT = 50  # calls a second, for the key that floods
_STEADY_RATE = 100


async def _measure(seconds: float, rounds: int, connections: int) -> None:
    async with kt.AsyncClient() as client:
        owners = await grow_to(3, client)
        hosts = list((await asyncio.to_thread(gateway_addresses)).values())
        names = list({owners[shard_of(client.namespace, f"e{n}")]: f"e{n}" for n in range(100)}.values())
        targets = [kt.cls(gateway_load.Driver, name=name) for name in ("flooder", "customer")]
        targets += [kt.fn(gateway_load.echo, name=name) for name in names]
        flooder, customer, *_ = await asyncio.gather(
            *(each.to_async(kt.Compute(cpus="100m"), client=client, stream_logs=False) for each in targets)
        )
        greedy, modest = [
            await client._operate(
                "tokens.create", {"name": name, "services": names, "rate_limit": f"{rate}/s"}
            )
            for name, rate in [("greedy", _LIMIT), ("modest", 2 * _STEADY_RATE)]
        ]
        await customer.pace(hosts, names[0], modest, _STEADY_RATE, 1)
        alone, beside, admitted, refused = [], [], 0, 0
        for _ in range(rounds):
            alone += await customer.pace(hosts, names[0], modest, _STEADY_RATE, seconds)
            latencies, statuses = await asyncio.gather(
                customer.pace(hosts, names[0], modest, _STEADY_RATE, seconds),
                flooder.flood(hosts, names, greedy, connections, seconds),
            )
            assert statuses.keys() == {200, 429}, statuses
            beside, admitted, refused = beside + latencies, admitted + statuses[200], refused + statuses[429]

    allowed = rounds * _LIMIT * (seconds + 1)  # each flood begins with a whole second's allowance
    print(f"Let in: {admitted:,} calls, {admitted / allowed:.2f}x the allowance. Refused: {refused:,}.")
    for title, percent in ("p50", 50), ("p99", 99):
        quiet, flooded = (1e3 * statistics.quantiles(each, n=100)[percent - 1] for each in (alone, beside))
        print(
            f"Another key's {title}: {quiet:.2f} ms alone, {flooded:.2f} beside it ({flooded / quiet:.2f}x)."
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.api_keys", description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--state-env", type=Path, required=True, help="as for `kt install --state-secret`")
    parser.add_argument("--seconds", type=float, default=15.0, help="of each quiet spell and each flood")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--connections", type=int, default=90, help="of the flood")
    options = parser.parse_args()
    with using_scratch_installation(options.kubeconfig, options.state_env):
        asyncio.run(_measure(options.seconds, options.rounds, options.connections))


if __name__ == "__main__":
    main()
