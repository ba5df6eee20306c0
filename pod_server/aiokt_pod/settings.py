"""What a backend tells a pod server, through its environment."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

_IDENTITY = ("POD_NAME", "POD_NAMESPACE", "POD_IP", "KT_SERVICE_NAME")
_PREFIX = "AIOKT_POD_"


@dataclass(frozen=True)
class PodSettings:
    name: str
    service: str
    identity: dict[str, str]  # the variables that workers see too
    credential: str = field(repr=False)
    directory: Path
    blobs: Path
    cache: Path
    runtime: str | None
    listen_fd: int | None
    orphan_timeout: float | None

    def likeliest_worker_env(self, own: Mapping[str, str]) -> dict[str, str]:
        env = {**own, "PYTHONUNBUFFERED": "1"}
        if self.listen_fd is not None:  # a local pod, whose PYTHONPATH is for the server alone
            env.pop("PYTHONPATH", None)
        return env

    @classmethod
    def take_from(cls, env: MutableMapping[str, str]) -> Self:
        """Removes the server's own variables, so that no child inherits them."""
        for name in "POD_NAME", "AIOKT_POD_CREDENTIAL", "AIOKT_POD_DIR":
            if not env.get(name):
                raise ValueError(f"{name} is not set. A gateway starts pod servers; deploy a service instead")
        own = {name.removeprefix(_PREFIX): env.pop(name) for name in list(env) if name.startswith(_PREFIX)}
        directory = Path(own["DIR"]).absolute()
        return cls(
            name=env["POD_NAME"],
            service=env.get("KT_SERVICE_NAME", ""),
            identity={name: env[name] for name in _IDENTITY if name in env},
            credential=own["CREDENTIAL"],
            directory=directory,
            blobs=Path(own.get("BLOBS") or directory / "blobs").absolute(),
            cache=Path(own.get("CACHE") or directory / "cache").absolute(),
            runtime=own.get("RUNTIME") or None,
            listen_fd=int(own["LISTEN_FD"]) if own.get("LISTEN_FD") else None,
            orphan_timeout=float(own["ORPHAN_TIMEOUT"]) if own.get("ORPHAN_TIMEOUT") else None,
        )
