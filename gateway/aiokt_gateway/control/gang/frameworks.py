"""The variables that each kind of distributed service gives its processes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aiokt.wire.schema.spec import Distribution


@dataclass(frozen=True)
class RankPosition:
    """Where one process stands in its gang."""

    addresses: Sequence[str]
    per_node: int
    node: int
    local_rank: int
    port: int
    one_machine: bool
    gpus: Sequence[str]  # the pod's, as CUDA_VISIBLE_DEVICES names them
    run_id: str

    @property
    def rank(self) -> int:
        return self.node * self.per_node + self.local_rank

    @property
    def world_size(self) -> int:
        return len(self.addresses) * self.per_node

    @property
    def own_gpus(self) -> range:
        """This rank's part of `gpus`, by index. Where ranks outnumber GPUs, neighbours share one."""
        first, end = (
            rank * len(self.gpus) // self.per_node for rank in (self.local_rank, self.local_rank + 1)
        )
        return range(first, max(end, first + 1)) if self.gpus else range(0)


@dataclass(frozen=True)
class Framework:
    port: int  # where its ranks meet; 0 if they do not
    env: Callable[[RankPosition], dict[str, str]]
    collectives: bool = True  # its ranks wait for one another, so they run one call at a time
    port_per_rank: bool = False


def _socket_address(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _pytorch(place: RankPosition) -> dict[str, str]:
    """As torchrun sets them. Libraries such as Lightning know it by TORCHELASTIC_RUN_ID."""
    return {
        "MASTER_ADDR": place.addresses[0],
        "MASTER_PORT": str(place.port),
        "GROUP_RANK": str(place.node),
        "GROUP_WORLD_SIZE": str(len(place.addresses)),
        "ROLE_NAME": "default",
        "ROLE_RANK": str(place.rank),
        "ROLE_WORLD_SIZE": str(place.world_size),
        "TORCHELASTIC_RUN_ID": place.run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def _jax(place: RankPosition) -> dict[str, str]:
    return {
        "JAX_COORDINATOR_ADDRESS": _socket_address(place.addresses[0], place.port),
        "JAX_PROCESS_ID": str(place.rank),
        "JAX_NUM_PROCESSES": str(place.world_size),
        "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, place.own_gpus or [place.local_rank])),
    }


def _tensorflow(place: RankPosition) -> dict[str, str]:
    # Every process is a TensorFlow worker, with a port of its own.
    stride = place.per_node if place.one_machine else 0
    workers = [
        _socket_address(address, place.port + node * stride + local_rank)
        for node, address in enumerate(place.addresses)
        for local_rank in range(place.per_node)
    ]
    visible = ",".join(place.gpus[index] for index in place.own_gpus)  # it claims all that it sees
    return {
        **({"CUDA_VISIBLE_DEVICES": visible} if visible else {}),
        "TF_CONFIG": json.dumps(
            {"cluster": {"worker": workers}, "task": {"type": "worker", "index": place.rank}}
        ),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_GPU_THREAD_MODE": "gpu_private",
    }


def _ray(place: RankPosition) -> dict[str, str]:
    head = place.addresses[0]
    return {"RAY_HEAD_NODE_IP": head, "RAY_ADDRESS": _socket_address(head, place.port)}


FRAMEWORKS = {
    "spmd": Framework(0, lambda _: {}, collectives=False),
    "pytorch": Framework(12345, _pytorch),
    "jax": Framework(1234, _jax),
    "tensorflow": Framework(2222, _tensorflow, port_per_rank=True),
    "ray": Framework(6379, _ray, collectives=False),
}


def ports_needed(distribution: Distribution) -> int:
    """How many ports in a row must be found for a gang whose pods share one machine."""
    framework = FRAMEWORKS[distribution.kind]
    if distribution.port or not framework.port:
        return 0
    return distribution.workers * distribution.num_proc if framework.port_per_rank else 1


def rank_environments(
    distribution: Distribution,
    addresses: Sequence[str],
    node: int,
    local_port: int | None = None,
    *,
    gpus: Sequence[str] = (),
    run_id: str = "none",
) -> tuple[dict[str, str], ...]:
    """The variables of each process on one node. A gang on one machine has a `local_port`."""
    framework = FRAMEWORKS[distribution.kind]
    port = distribution.port or local_port or framework.port
    places = (
        RankPosition(
            addresses, distribution.num_proc, node, local_rank, port, local_port is not None, gpus, run_id
        )
        for local_rank in range(distribution.num_proc)
    )
    return tuple(
        {
            "WORLD_SIZE": str(place.world_size),
            "RANK": str(place.rank),
            "LOCAL_RANK": str(place.local_rank),
            "LOCAL_WORLD_SIZE": str(place.per_node),
            "NODE_RANK": str(node),
            "POD_IPS": ",".join(addresses),
            **framework.env(place),
        }
        for place in places
    )
