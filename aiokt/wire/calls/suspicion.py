"""Which call killed a worker that ran several? Each runs again among fewer, until one dies alone. No I/O.

Whoever sees the loss marks each call's error. Whoever keeps the call's retries, a client or the gateway's
job runner, sends it again with the options `apart` and `apart_for`, and the router keeps it apart.
"""

import copy
from dataclasses import dataclass

from aiokt.wire.codecs.failures import failure_is, unpack_failure
from aiokt.wire.errors import Error
from aiokt.wire.protocol.frames import Options

_GROUPS = 8  # that the calls of one crash are split into
_MOST_RERUNS = 12  # a call that dies by way of a call to its own service is never alone
_MARGIN, _LEAST_SECONDS = 1.5, 2.0


def shared(loss: Error, calls: int, ran_for: float) -> Error:
    """The error for one of several calls that were lost with their worker. It had run `ran_for` seconds."""
    error = copy.copy(loss)
    error.args = (
        f"{loss}. {calls} calls shared the worker, and any of them may be the cause; "
        "with retries=1 or more they run again apart, and only that one fails",
    )
    vars(error).update(shared_by=calls, ran_for=ran_for)
    return error


@dataclass(frozen=True)
class Suspicion:
    company: int  # the most calls that may run together, itself included
    seconds: float  # for how long. By then it is well past the point at which the worker died
    reruns: int

    @property
    def options(self) -> Options:
        return {"apart": self.company, "apart_for": self.seconds}


def suspicion_after(error: Exception, earlier: Suspicion | None) -> Suspicion | None:
    """How to run a call again at no cost to its retries. None if the failure counts as its own."""
    calls, ran_for = vars(error).get("shared_by"), vars(error).get("ran_for")
    # With a traceback it was raised by the target, which had it from a call of its own.
    if type(calls) is not int or type(ran_for) is not float or vars(error).get("remote_traceback"):
        return None
    company, reruns = (min(calls, earlier.company), earlier.reruns) if earlier else (calls, 0)
    if reruns == _MOST_RERUNS:
        return None
    return Suspicion(max(company // _GROUPS, 1), _MARGIN * ran_for + _LEAST_SECONDS, reruns + 1)


def suspicion_after_failure(failure: bytes, earlier: Suspicion | None) -> Suspicion | None:
    """The same for a gateway, which rebuilds no error of a user's."""
    is_loss = failure_is(failure, ["aiokt:WorkerCrashed", "aiokt:PodTerminatedError"])
    return suspicion_after(unpack_failure(failure), earlier) if is_loss else None
