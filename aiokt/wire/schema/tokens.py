"""What a token may be limited to. One that is limited to some services is an API key."""

import math
from dataclasses import dataclass

from aiokt.wire.schema.rates import parse_rate
from aiokt.wire.schema.rules import check_name, require

_MOST_SERVICES = 100


@dataclass(frozen=True)
class TokenLimits:
    services: tuple[str, ...] = ()
    expires: float | None = None  # seconds since the epoch
    rate_limit: str | None = None

    def check(self, scope: str) -> None:
        require(len(self.services) <= _MOST_SERVICES, f"a token may name at most {_MOST_SERVICES} services")
        for name in self.services:
            check_name(name, "a service's name")
        require(
            scope == "call" or not self.services,
            "a token that may deploy can reach every service, so --service goes only with --scope call",
        )
        require(math.isfinite(self.expires or 0), "a token's expiry must be a time")
        if self.rate_limit is not None:
            parse_rate(self.rate_limit, "--rate-limit")
            require(self.services, "--rate-limit is for an API key; name its services with --service")


NO_LIMITS = TokenLimits()
