"""How one gateway is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from aiokt.wire.schema.resuming import RESUME_WINDOW


@dataclass(frozen=True)
class SharedState:
    """Where several gateways keep what they share. The bucket's provider reads its own variables."""

    database_url: str = field(repr=False)
    bucket_url: str = field(repr=False)


@dataclass(frozen=True)
class GatewaySettings:
    data: Path  # blobs, jobs and logs
    shared: SharedState | None = None  # if set, `data` is only a cache
    tls_cert: Path | None = None
    tls_key: Path | None = None
    idle_exit: float | None = None  # exit after this many seconds with no service and no client
    default_ttl: float | None = None  # for services that set no inactivity_ttl
    session_linger: float = 30.0
    resume_window: float = RESUME_WINDOW
    drain_timeout: float = 25.0  # how long a polite stop waits for calls that the next could not resume

    def blob_directory(self, namespace: str) -> Path:
        return self.data / "blobs" / namespace

    def namespaces_with_blobs(self) -> list[str]:
        """Blocks."""
        return [path.parent.name for path in self.data.glob("blobs/*/sha256")]
