"""This machine's NVIDIA GPUs, and which of them a pod gets."""

import csv
import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from aiokt.wire.errors import ResourceNotAvailableError
from aiokt.wire.schema.spec import PodSpec, ServiceSpec
from aiokt_gateway.backends.gpu_types import is_gpu_type


class Gpu(NamedTuple):
    number: int
    model: str


def discover() -> list[Gpu]:
    """Those that the gateway's own CUDA_VISIBLE_DEVICES leaves it."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    limit = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = None if limit is None else [word.strip() for word in limit.split(",")]
    rows = (row for row in csv.reader(listing.splitlines(), skipinitialspace=True) if len(row) == 3)
    return [
        Gpu(int(number), model)
        for number, uuid, model in rows
        if visible is None
        or any(v == number or (v.startswith("GPU-") and uuid.startswith(v)) for v in visible)
    ]


def suitable(present: Sequence[Gpu], pod: PodSpec) -> list[Gpu]:
    return [g for g in present if not pod.gpu_types or any(is_gpu_type(t, g.model) for t in pod.gpu_types)]


def require(present: Sequence[Gpu], spec: ServiceSpec) -> None:
    """Raise unless the replicas that `spec` starts with would fit. Services do not reserve GPUs."""
    if spec.pod.gpu_fraction or spec.pod.gpu_memory:
        replicas = 1  # they share
    elif spec.distribution:
        replicas = spec.distribution.quorum_workers or spec.distribution.workers
    elif spec.autoscaling:
        replicas = max(spec.autoscaling.min_scale, spec.autoscaling.initial_scale or 1)
    else:
        replicas = max(spec.replicas, 1)
    needed = replicas * spec.pod.gpus
    if needed > len(suitable(present, spec.pod)):
        kind = f" of type {' or '.join(spec.pod.gpu_types)}" if spec.pod.gpu_types else ""
        found = ", ".join(f"{n} x {model}" for model, n in Counter(g.model for g in present).items())
        raise ResourceNotAvailableError(
            f"This needs {needed} GPU{'s' * (needed > 1)}{kind}, and this machine has {found or 'none'}. "
            "Ask for fewer, or deploy to a cluster (`kt install`)."
        )


def least_used(candidates: Sequence[Gpu], count: int, taken: Iterable[int]) -> list[Gpu]:
    users = Counter(taken)
    return sorted(sorted(candidates, key=lambda gpu: users[gpu.number])[:count])
