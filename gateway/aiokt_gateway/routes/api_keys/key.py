"""One API key: its services, its allowance, and the bounds on what it asks for."""

import time
from collections.abc import Callable

from aiokt.wire import errors
from aiokt.wire.codecs.failures import kind_name, without_traceback
from aiokt.wire.errors import AuthError, RateLimited, ServiceNotFound
from aiokt.wire.protocol.frames import Options
from aiokt.wire.schema.rates import parse_rate
from aiokt.wire.schema.tokens import TokenLimits
from aiokt_gateway.routes.api_keys.ledger import Rate, RateLedger

# An option that is in neither set is refused, so a later one is closed to API keys until it is listed.
_OPTIONS = frozenset(
    {
        *("codec", "timeout", "run_timeout", "priority", "affinity", "model_id", "workers"),
        *("trace", "spans", "replica", "session", "refs", "resume"),
    }
)
# Clients set these unasked. They would show the service's output, or put a call ahead of others.
_DROPPED = frozenset({"logs", "terminal", "via", "wait", "apart", "apart_for"})
_MOST_RETRIES = 10  # of a job or a batch's item, whose attempts the rate limit does not count
# Refusing costs the gateway as much as serving. Past a burst it takes its time, which slows a flood down.
_REFUSAL_EVERY, _PROMPT_REFUSALS, _LONGEST_PAUSE = 0.05, 5, 2.0
UNWELL = "the service is in trouble; its operator can see why"
# Their messages quote image steps, logs, stacks and the errors of a start-up.
_OPERATORS_ERRORS = (
    *(errors.StartupError, errors.ImagePullError, errors.PodContainerError, errors.WorkerCrashed),
    *(errors.ServiceHealthError, errors.ServiceTimeoutError),
    *(errors.ResourceNotAvailableError, errors.QueueUnschedulableError),
)
_WITHHELD = dict.fromkeys(map(kind_name, _OPERATORS_ERRORS), UNWELL)


def forbidden(what: str) -> AuthError:
    return AuthError(f"an API key may only call its services, and {what} is not open to it", status_code=403)


def shown_failure(failure: bytes) -> bytes:
    """A traceback has the service's source lines."""
    return without_traceback(failure, "An API key is not shown the traceback.", _WITHHELD)


class ApiKey:
    def __init__(
        self,
        name: str,
        id: str,
        limits: TokenLimits,
        ledger: RateLedger,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`id` tells it from an earlier key of this name, and is no secret."""
        self.name, self.id, self.limits = name, id, limits
        self.prefix = f"{name}.{id}/"  # of its jobs' ids and its batches' names, as they are stored
        self._rate = None if limits.rate_limit is None else Rate(*parse_rate(limits.rate_limit))
        self._ledger = ledger
        self._clock = clock
        self._refusals_until = 0.0

    def no_service(self, name: str) -> ServiceNotFound:
        """The same words whether or not there is one, and with no hint at another's name."""
        services = ", ".join(self.limits.services)
        return ServiceNotFound(f"there is no service {name!r:.100} for this API key, which is for {services}")

    def check_service(self, name: str) -> None:
        if name not in self.limits.services:
            raise self.no_service(name)

    def check_work(self, options: Options, retries: int = 0, *, also: frozenset[str] = frozenset()) -> None:
        """Takes out of `options` what is not for an API key, or raises if it was asked for."""
        for name in options.keys() - _OPTIONS - also:
            if name not in _DROPPED:
                raise forbidden(f"the option {name!r:.50}")
            del options[name]
        if options.get("codec", "").startswith("pickle"):
            raise forbidden("pickle, which runs any code,")
        if options.get("priority", 0) > 0:
            raise forbidden("a priority above 0")
        if retries > _MOST_RETRIES:
            raise forbidden(f"a job with over {_MOST_RETRIES} retries")

    def take(self, calls: int = 1) -> int:
        """Gives how many of them its allowance had room for."""
        if self._rate is None:
            return calls
        self.charge(taken := min(calls, self._ledger.available(self.id, self._rate)))
        return taken

    def charge(self, calls: int) -> None:
        """Even if that leaves it in debt."""
        if self._rate is not None and calls > 0:
            self._ledger.spend(self.id, calls * self._rate.interval)

    def over_limit(self) -> RateLimited:
        assert self._rate is not None
        wait = round(self._ledger.wait(self.id, self._rate), 3)
        return RateLimited(
            f"the API key {self.name} is over its limit of {self.limits.rate_limit}; try again in {wait:g} s",
            retry_after=wait,
        )

    def pause_before_refusal(self) -> float:
        now, burst = self._clock(), _PROMPT_REFUSALS * _REFUSAL_EVERY
        ahead = min(max(self._refusals_until - now, 0.0) + _REFUSAL_EVERY, burst + _LONGEST_PAUSE)
        self._refusals_until = now + ahead
        return max(ahead - burst, 0.0)
