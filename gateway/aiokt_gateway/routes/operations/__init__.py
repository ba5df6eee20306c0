"""What clients can ask of the gateway. Importing a module here registers its operations."""

from aiokt_gateway.routes.operations import (
    access,
    backups,
    batches,
    data,
    deploys,
    files,
    gateways,
    jobs,
    logs,
    metrics,
    replays,
    resources,
    running_work,
    services,
    sessions,
    waits,
)

__all__ = [
    "access",
    "backups",
    "batches",
    "data",
    "deploys",
    "files",
    "gateways",
    "jobs",
    "logs",
    "metrics",
    "replays",
    "resources",
    "running_work",
    "services",
    "sessions",
    "waits",
]
