"""How a pod reaches the gateway."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from aiokt.wire.schema.cluster import GATEWAY_NAME, GATEWAY_PORT
from aiokt_gateway.settings import GatewaySettings

RESOLVER_FILE = Path("/etc/resolv.conf")


def _cluster_domain(namespace: str) -> str:
    """The kubelet puts it in each pod's search list."""
    with suppress(OSError):
        pattern = rf"^search\b.*?\s{re.escape(namespace)}\.svc\.(\S+)"
        if found := re.search(pattern, RESOLVER_FILE.read_text(errors="replace"), re.MULTILINE):
            return found[1].removesuffix(".")
    return "cluster.local"


@dataclass(frozen=True)
class GatewayAddress:
    address: str  # host and port
    full_host: str  # with the cluster's domain, as an alias needs it
    trust: bytes | None = None  # the certificates to check the gateway's against; None without TLS

    @classmethod
    def of(cls, settings: GatewaySettings, namespace: str) -> Self:
        host = f"{GATEWAY_NAME}.{namespace}.svc"
        address, full_host = f"{host}:{GATEWAY_PORT}", f"{host}.{_cluster_domain(namespace)}"
        if settings.tls_cert is None:
            return cls(address, full_host)
        authority = settings.tls_cert.with_name("ca.crt")
        trust = (authority.exists() and authority.read_bytes()) or settings.tls_cert.read_bytes()
        return cls(address, full_host, trust)

    @property
    def url(self) -> str:
        return f"{'https' if self.trust else 'http'}://{self.address}"
