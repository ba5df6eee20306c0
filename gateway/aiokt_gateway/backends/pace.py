"""How many pods a rolling update may add, and how many replicas it may take away."""

from math import ceil, floor

from aiokt.wire.schema.spec import Serving


def pace(limits: Serving, size: int) -> tuple[int | None, int]:
    """`max_surge` and `max_unavailable` in replicas. Shares are rounded as Kubernetes does."""

    def count(limit: int | str) -> float:
        return int(limit.removesuffix("%")) * size / 100 if isinstance(limit, str) else limit

    unavailable = floor(count(limits.max_unavailable or 0))
    if limits.max_surge is None:  # a pod more than it needs could be refused, and that fails a deploy
        return 0 if unavailable else None, unavailable
    surge = ceil(count(limits.max_surge))
    return surge, max(unavailable, int(surge == 0))
