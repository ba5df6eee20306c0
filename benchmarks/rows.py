"""What is measured, at what size, and on which systems."""

from dataclasses import asdict, dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Scale:
    seconds: float = 3.0  # of each timed load
    tries: int = 5  # of work that is timed once: a transfer, a redeploy
    map_items: int = 20_000
    gathered: int = 100_000
    array_mb: int = 100
    argument_mb: int = 1000
    shared_mb: int = 200
    files: int = 1000
    ranks: int = 16


QUICK = Scale(seconds=1.0, tries=2, map_items=4000)


class Row(NamedTuple):
    title: str
    unit: str
    systems: tuple[str, ...]

    @property
    def higher_is_better(self) -> bool:
        return self.unit.endswith("/s")

    def heading(self, scale: Scale) -> str:
        return self.title.format(**asdict(scale))


_PEERS = ("ray-actor", "ray-tasks", "ray-serve", "dask")
_LOCAL = ("aiokt", *_PEERS, "kubetorch")
_CALLERS = (*_LOCAL, "aiokt-proxy")
_OURS = ("aiokt", "aiokt-sockets")
_HEAVY = ("aiokt", *_PEERS, "aiokt-proxy")  # kubetorch would need minutes for each of these rows

# In the order in which they run: the idle rows come before any load, the gateway's peak before big arrays.
ROWS = {
    "start": Row("Nothing running to first result", "s", _CALLERS),
    "cold": Row("A new service to its first result; a bare pod to Ready", "s", ("aiokt-proxy", "bare-pod")),
    "idle-memory": Row("Idle memory, RSS of all processes", "MB", _LOCAL),
    "idle-pss": Row("The same, with shared pages counted once (PSS)", "MB", _LOCAL),
    "idle-cpu": Row("Idle CPU, all processes", "% of a core", _LOCAL),
    "latency": Row("One call at a time, p50", "ms", (*_CALLERS, "aiokt-pod", "sockets")),
    "async-100": Row("100 in flight, async target", "calls/s", (*_CALLERS, "aiokt-pod")),
    "async-1000": Row("1,000 in flight, async target", "calls/s", (*_HEAVY, "aiokt-pod")),
    "sync-100": Row("100 in flight, sync target", "calls/s", _CALLERS),
    "sync-1000": Row("1,000 in flight, sync target", "calls/s", _HEAVY),
    "rate-100": Row("100 arrivals a second, p99", "ms", _CALLERS),
    "rate-500": Row("500 arrivals a second, p99", "ms", _HEAVY),
    "streams-1000": Row("1,000 streams of small items at once", "items/s", ("aiokt", "ray-serve")),
    "map": Row("A map of {map_items:,} items", "calls/s", _HEAVY),
    "gather": Row("{gathered:,} calls gathered at once", "calls/s", ("aiokt",)),
    "steady-1000": Row("CPU a call, with 1,000 in flight throughout", "µs", ("aiokt",)),
    "steady-100000": Row("The same with 100,000", "µs", ("aiokt",)),
    "gateway-peak": Row("The gateway's peak RSS, up to the end of that", "MB", ("aiokt",)),
    "array": Row("A {array_mb} MB array, there and back", "ms", (*_HEAVY, "aiokt-sockets", "sockets")),
    "array-seldom": Row("The same, after a pause of 10 s", "ms", (*_HEAVY, "aiokt-sockets")),
    "beside-array": Row("A small call during that transfer, p50", "ms", (*_HEAVY, "aiokt-sockets")),
    "beside-array-worst": Row("The slowest such call", "ms", (*_HEAVY, "aiokt-sockets")),
    "shared": Row("30 calls that share {shared_mb} MB, on two replicas", "ms", ("aiokt", "ray-actor")),
    "peak-client": Row("A {argument_mb:,} MB argument: the client's peak RSS grows by", "MB", _OURS),
    "peak-worker": Row("The worker's grows by", "MB", _OURS),
    "peak-gateway": Row("The gateway's grows by", "MB", _OURS),
    "http": Row("Plain HTTP, 100 connections", "requests/s", ("aiokt", "aiokt-asgi", "ray-serve", "nginx")),
    "redeploy": Row(
        "Edit one file of {files:,} to first new result",
        "s",
        ("aiokt", "aiokt-proxy", "ray-actor", "ray-serve", "dask", "kubetorch"),
    ),
    "spmd": Row("A no-op on {ranks} ranks, p50", "ms", ("aiokt", "ray-actor")),
    "services-10": Row("CPU a call, with 1,000 in flight to one of 10 services", "µs", ("aiokt",)),
    "spread-10": Row("The same, spread over all 10", "µs", ("aiokt",)),
    "services-100": Row("To one of 100 services", "µs", ("aiokt",)),
    "spread-100": Row("Spread over all 100", "µs", ("aiokt",)),
}
# Rows that begin like this are left out by --quick.
_SLOW = (
    *("idle-cpu", "rate-", "streams-", "steady-", "array-seldom", "shared"),
    *("peak-", "http", "spmd", "services-", "spread-"),
)
SLOW_ROWS = [row for row in ROWS if row.startswith(_SLOW)]


class Contender(NamedTuple):
    label: str
    driver: str  # "<module in systems/>:<class>"
    environment: str | None = None  # None: the one that runs the benchmarks


LOCAL_SYSTEMS = {
    "aiokt": Contender("aiokt", "ours:Local"),
    "aiokt-sockets": Contender("aiokt, without shared memory", "ours:OverSockets"),
    "aiokt-asgi": Contender("aiokt, as a reverse proxy", "ours:ReverseProxy"),
    "ray-actor": Contender("Ray actor", "ray_core:Actors", "ray"),
    "ray-tasks": Contender("Ray tasks", "ray_core:Tasks", "ray"),
    "ray-serve": Contender("Ray Serve, optimised", "ray_serve:Serve", "ray"),
    "dask": Contender("Dask", "dask_cluster:Dask", "dask"),
    "kubetorch": Contender("kubetorch, pod server alone", "kubetorch_pod:PodServer", "kubetorch"),
    "nginx": Contender("nginx and uvicorn", "nginx:Nginx"),
    "sockets": Contender("Bare sockets (the floor)", "sockets:Sockets"),
}
CLUSTER_SYSTEMS = {
    "aiokt-proxy": Contender("aiokt, through the API server", "ours:ThroughProxy"),
    "aiokt-pod": Contender("aiokt, from a pod", "ours:FromPod"),
    "bare-pod": Contender("A bare pod (the floor)", "bare_pod:BarePod"),
}
SYSTEMS = LOCAL_SYSTEMS | CLUSTER_SYSTEMS
