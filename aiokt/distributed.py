"""What a rank can ask about its gang."""

import os

from aiokt.wire.errors import Error, ServiceTimeoutError

__all__ = ["pod_ips"]


def pod_ips(quorum_workers: int | None = None, quorum_timeout: float = 0) -> list[str]:
    """The addresses of the gang's pods, node 0 first. Outside a gang, those in `LOCAL_IPS`.

    A rank starts once its gang has formed and ends when that changes, so the answer is final:
    too few pods are an error at once, without waiting out `quorum_timeout`.
    """
    listed = os.environ.get("POD_IPS") or os.environ.get("LOCAL_IPS", "")
    addresses = listed.replace(",", " ").split()
    if not addresses:
        raise Error(
            "pod_ips() works inside a service made with Compute.distribute; "
            "elsewhere, set LOCAL_IPS to addresses with commas between"
        )
    if len(addresses) < (quorum_workers or 0):
        raise ServiceTimeoutError(
            f"the gang has {len(addresses)} pods, not {quorum_workers}; see distribute(quorum_workers=)"
        )
    return addresses
