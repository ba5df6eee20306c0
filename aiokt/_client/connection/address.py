"""How to reach a gateway."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import ssl


@dataclass(frozen=True)
class Address:
    url: str  # what is dialled
    token: str = field(repr=False)
    public_url: str  # what `endpoint()` starts with
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    tls: "ssl.SSLContext | None" = None
    proxy: str | bool = False
    socket_options: Mapping[str, Any] = field(default_factory=dict)


class GatewayStopped(Exception):
    """It was stopped on purpose, with its services."""


class Locator(Protocol):
    """Asked before every connection, from any loop or thread, so it keeps no loop's objects."""

    async def locate(
        self, namespace: str, *, failed: Exception | None = None, resuming: bool = False
    ) -> Address:
        """`failed` is why the last address did not work: refresh what may be stale, or raise
        an error that tells the user what to do. When `resuming`, a gateway that was stopped on
        purpose is not started again."""
        ...


def trusting(ca_file: str | None) -> "ssl.SSLContext":
    """For a gateway with a certificate from that file or issued by one, or else from a public CA. Blocks."""
    import ssl

    try:
        tls = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"ca_file {ca_file} must hold certificates as PEM: {error}") from None
    if ca_file:
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it may be the gateway's own certificate
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # from 3.13 it refuses the CAs that `openssl req` makes
    return tls
