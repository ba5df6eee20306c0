"""How one gateway is set up."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from aiokt.wire.schema.proxies import Network
from aiokt.wire.schema.resuming import RESUME_WINDOW

# Ours, and those that asyncpg and obstore read for themselves.
_STATE_VARIABLES = "AIOKT_DATABASE_", "AIOKT_BUCKET_", "PG", "AWS_", "GOOGLE_", "AZURE_"


@dataclass(frozen=True)
class SharedState:
    """Where several gateways keep what they share. The bucket's provider reads its own variables."""

    database_url: str = field(repr=False)
    bucket_url: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> "SharedState":
        """Also tidies the libraries' variables in place, so call it before any thread starts."""
        for name, value in os.environ.items():
            if name.startswith(_STATE_VARIABLES):
                os.environ[name] = _as_meant(value)
        return cls(
            _url("AIOKT_DATABASE_URL", "postgresql://USER:PASSWORD@HOST/DATABASE", "postgresql", "postgres"),
            _url("AIOKT_BUCKET_URL", "s3://BUCKET, gs://BUCKET or az://CONTAINER", "s3", "gs", "az"),
        )


def _as_meant(value: str) -> str:
    """kubectl keeps the quotes of an env file, and all of a file that holds one value."""
    value = value.removeprefix("\ufeff").strip()
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1].strip() if quoted else value


def _url(name: str, example: str, *schemes: str) -> str:
    if not (url := os.environ.get(name)):
        raise ValueError(f"{name} is not set. It must be a URL such as {example}")
    scheme, _, rest = url.partition("://")
    if scheme not in schemes or not rest:  # not shown, since a password may be anywhere in it
        raise ValueError(f"{name} must be a URL such as {example}")
    return url


@dataclass(frozen=True)
class GatewaySettings:
    data: Path  # blobs, jobs and logs
    shared: SharedState | None = None  # if set, `data` is only a cache
    name: str = "gateway"
    address: str = ""  # where the gateways that share its state find it: a host and a port
    names_port: int | None = None  # a second one, on which a request's host is <service>.<namespace>
    trusted_proxies: tuple[Network, ...] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None
    access_log: bool = False
    traces_url: str | None = None  # None: HTTP requests have no spans
    trace_ratio: float = 1.0
    idle_exit: float | None = None  # exit after this many seconds with no service and no client
    default_ttl: float | None = None  # for services that set no inactivity_ttl
    data_quota: int | None = None  # bytes, for each namespace. None: half of its disk, or 1 TiB of a bucket
    session_linger: float = 30.0
    resume_window: float = RESUME_WINDOW
    drain_timeout: float = 25.0  # how long a polite stop waits for calls that the next could not resume

    def blob_directory(self, namespace: str) -> Path:
        return self.data / "blobs" / namespace

    def namespaces_with_blobs(self) -> list[str]:
        """Blocks."""
        return [path.parent.name for path in self.data.glob("blobs/*/sha256")]
