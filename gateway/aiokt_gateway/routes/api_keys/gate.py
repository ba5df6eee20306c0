"""What stands between an API key's calls and the routers, on the channel and over HTTP alike."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.errors import Error
from aiokt.wire.protocol.frames import ERROR, Frame
from aiokt_gateway.control.table import ServiceTable
from aiokt_gateway.routes.api_keys.key import ApiKey, shown_failure
from aiokt_gateway.routing.origin import Origin
from aiokt_gateway.routing.stats import ApiKeyStats
from aiokt_gateway.service_key import ServiceKey

# Only the gateway may set these, since a web app believes what such a call says of its client.
_OF_HTTP = frozenset({"http", "route", "asgi"})
_MOST_PAUSED = 10_000


class _PausedRefusal:
    def on_request(self, frame: Frame) -> None:
        """Whatever the caller sends, its answer is on the way."""


class ApiKeyGate:
    def __init__(
        self, key: ApiKey, origin: Origin, services: ServiceTable, namespace: str, *, over_http: bool
    ) -> None:
        self._key = key
        self._origin = origin
        self._services = services
        self._namespace = namespace
        self._also = _OF_HTTP if over_http else frozenset[str]()
        self._paused = 0
        origin.refusal_of_unstarted = self._refusal_of_unstarted

    def admit(self, frame: Frame, *, is_here: bool) -> bool:
        """If not, the call is answered. One whose service is not here is counted by its owner."""
        _, call, service, _, _, options, _ = frame
        try:
            self._key.check_service(service)
            self._key.check_work(options, also=self._also)
        except Error as error:
            self._after_pause(call, partial(error.with_traceback, None))
            return False
        if not is_here:
            return True
        stats = self._stats(service)
        if "resume" not in options and not self._key.take():
            stats.rate_limited += 1
            self._after_pause(call, self._key.over_limit)
            return False
        self._origin.watch(call, partial(_conclude, stats, time.monotonic()))
        return True

    def watch_operation(self, call: int) -> None:
        self._origin.watch(call, _redact)

    def _refusal_of_unstarted(self, service: str) -> Error | None:
        """Or to say that a call came from an earlier gateway would be a way past the limit."""
        if self._key.take():
            return None
        self._stats(service).rate_limited += 1
        return self._key.over_limit()

    def _stats(self, name: str) -> ApiKeyStats:
        service = self._services.services.get(ServiceKey(self._namespace, name))
        return ApiKeyStats() if service is None else service.api_keys[self._key.name]

    def _after_pause(self, call: int, error: Callable[[], Error]) -> None:
        def answer() -> None:
            self._paused -= 1
            self._origin.fail(call, error())

        if (pause := self._key.pause_before_refusal()) and self._paused < _MOST_PAUSED:
            self._paused += 1
            self._origin.calls[call] = _PausedRefusal()
            asyncio.get_running_loop().call_later(pause, answer)
        else:
            self._origin.fail(call, error())


def _conclude(stats: ApiKeyStats, arrival: float, ending: Frame) -> None:
    stats.calls.count_end(arrival, _has_failed(ending))
    _redact(ending)


def _has_failed(ending: Frame) -> bool:
    return bool(ending[0] == ERROR and ending[3] != CANCELLED)


def _redact(ending: Frame) -> None:
    if _has_failed(ending):
        ending[3] = shown_failure(ending[3])
