"""What `kt.report` says, on its way from a worker to the balancer and the autoscaler."""

from typing import Any, NamedTuple, SupportsFloat

TOPIC = "load"
_MOST = 1e15  # so that no sum of loads overflows


class ReportedLoad(NamedTuple):
    load: float
    calls: int  # that were running at the time, and so are part of the load

    @classmethod
    def parse(cls, data: Any) -> "ReportedLoad":
        load, calls = data
        return cls(checked_load(load), int(checked_load(calls)))


def checked_load(load: object) -> float:
    """NumPy's and PyTorch's scalars count as numbers."""
    if type(load) is not float and type(load) is not int:
        if isinstance(load, bool) or not isinstance(load, SupportsFloat):
            raise TypeError(f"load must be a number, such as 0.8 or a queue's length, not {load!r:.80}")
        load = float(load)
    if not 0 <= load <= _MOST:
        raise ValueError(
            f"load must be from 0 to {_MOST:g}, not {load!r:.80}. While it is unknown, report nothing"
        )
    return float(load)
