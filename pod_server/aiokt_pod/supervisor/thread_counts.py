"""Sizing numeric libraries' thread pools by `cpus`, where they would count the machine's cores."""

import os

from aiokt.wire.hooks import THREAD_DEFAULTS
from aiokt.wire.schema.loading import Load
from aiokt.wire.schema.quantities import parse_quantity

# MKL, OpenBLAS, BLIS and numexpr follow the first. Their own variables would overrule a user who sets it.
_VARIABLES = ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS")


def thread_counts(load: Load, env: dict[str, str]) -> dict[str, str]:
    """The variables that `env` lacks, with each worker's share of the pod's cores."""
    cpus, distribution = load.spec.pod.cpus, load.spec.distribution
    kind = distribution and distribution.kind
    if cpus is not None and kind != "ray":  # Ray sizes each task's pool
        share = min(parse_quantity(cpus), os.cpu_count() or 1) / len(load.processes)
        counts = dict.fromkeys(_VARIABLES, max(1, int(share)))
    elif kind == "pytorch" and len(load.processes) > 1:
        counts = {"OMP_NUM_THREADS": 1}  # as torchrun does, or each rank would take every core
    else:
        return {}
    unset = {name: str(count) for name, count in counts.items() if name not in env}
    return unset | {THREAD_DEFAULTS: ",".join(unset)}
