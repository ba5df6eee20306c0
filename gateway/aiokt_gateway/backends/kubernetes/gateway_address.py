"""How a pod reaches the gateway."""

from dataclasses import dataclass
from typing import Self

from aiokt.wire.schema.cluster import GATEWAY_NAME, GATEWAY_PORT
from aiokt_gateway.settings import GatewaySettings


@dataclass(frozen=True)
class GatewayAddress:
    address: str  # host and port
    trust: bytes | None = None  # the certificates to check the gateway's against; None without TLS

    @classmethod
    def of(cls, settings: GatewaySettings, namespace: str) -> Self:
        address = f"{GATEWAY_NAME}.{namespace}.svc:{GATEWAY_PORT}"
        if settings.tls_cert is None:
            return cls(address)
        authority = settings.tls_cert.with_name("ca.crt")
        return cls(address, (authority.exists() and authority.read_bytes()) or settings.tls_cert.read_bytes())

    @property
    def url(self) -> str:
        return f"{'https' if self.trust else 'http'}://{self.address}"
