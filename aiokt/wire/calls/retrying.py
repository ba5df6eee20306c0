"""Whether work that failed runs again, and when. Clients, jobs and batches all go by this. No I/O."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from aiokt.wire.backoff import backoff
from aiokt.wire.codecs.failures import failure_is, failure_number
from aiokt.wire.errors import CallTimeout, Retry

DEFAULT_BACKOFF = 0.1, 10.0  # the first pause and the longest
STARTED = "started"  # a note: whether a call that has a `run_timeout` has left the queue
TIMED_OUT = "timed_out"  # a note from the caller: the cancel that follows is for its time limit


class Rerun(NamedTuple):
    pause: float
    uses_retry: bool


def overran(run_timeout: float) -> CallTimeout:
    """The error of an attempt that outlasted `run_timeout`. Unlike other timeouts it is worth a retry."""
    error = CallTimeout(f"the attempt did not finish within its run_timeout of {run_timeout:g} s")
    vars(error)["run_timeout"] = run_timeout
    return error


def is_overrun(failure: bytes) -> bool:
    return failure_number(failure, "aiokt:CallTimeout", "run_timeout") is not None


def asked_pause(failure: bytes) -> float | None:
    """The `after` of a `Retry`, or None for any other failure."""
    if not failure_is(failure, ["aiokt:Retry"]):
        return None
    after = failure_number(failure, "aiokt:Retry", "after")
    return Retry.after if after is None else after  # a subclass may not have set it


def rate_limit_wait(failure: bytes) -> float | None:
    """The `retry_after` of a `RateLimited`, or None for any other failure."""
    return failure_number(failure, "aiokt:RateLimited", "retry_after")


def is_retriable(failure: bytes, retry_on: Iterable[str] = ()) -> bool:
    """`retry_on` holds the `kind_name` of each class."""
    return failure_is(failure, ["aiokt:TransientError", *retry_on]) or is_overrun(failure)


def rerun_after(
    failure: bytes, *, retriable: bool, used: int, retries: int, pauses: Sequence[float] | None = None
) -> Rerun | None:
    """None if the failure is final. `used` is how many of its `retries` the work has had before."""
    if (pause := asked_pause(failure)) is not None:
        return Rerun(pause, uses_retry=False)
    if retriable and used < retries:
        first, longest = pauses or DEFAULT_BACKOFF
        pause = backoff(used + 1, first, longest) + (rate_limit_wait(failure) or 0.0)
        return Rerun(pause, uses_retry=True)
    return None
