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
    if cpus is None or (distribution and distribution.kind == "ray"):  # Ray sizes each task's pool
        return {}
    count = max(1, int(min(parse_quantity(cpus), os.cpu_count() or 1) / len(load.processes)))
    unset = [name for name in _VARIABLES if name not in env]
    return dict.fromkeys(unset, str(count)) | {THREAD_DEFAULTS: ",".join(unset)}
