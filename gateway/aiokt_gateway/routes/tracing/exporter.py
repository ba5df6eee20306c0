"""Sends spans to a collector, as OTLP's JSON over HTTP."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Sequence

import aiohttp
import anyio

from aiokt.wire.backoff import backoff
from aiokt.wire.schema.spans import Attributes, Span
from aiokt.wire.version import VERSION

logger = logging.getLogger(__name__)

_KEPT = 8192  # past this many, the oldest are dropped
_BATCH = 256
_GATHERING = 0.5
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_LAST_TRY = 2.0
_LONGEST_PAUSE = 30.0
_WORTH_A_RETRY = 429, 502, 503, 504
_SERVER_KIND, _ERROR_STATUS = 2, 2

Traced = tuple[str, Span]  # with its trace's id


class SpanExporter:
    def __init__(self, url: str, resource: Attributes) -> None:
        self._url = url
        self._resource = resource
        self._waiting: deque[Traced] = deque(maxlen=_KEPT)
        self._batch: list[Traced] = []
        self._has_spans = asyncio.Event()
        self._is_failing = False

    def add(self, trace: str, span: Span) -> None:
        self._waiting.append((trace, span))
        self._has_spans.set()

    async def run(self) -> None:
        """Once cancelled, it still tries to send what it has."""
        async with aiohttp.ClientSession(timeout=_TIMEOUT) as http:
            try:
                while True:
                    await self._has_spans.wait()
                    await asyncio.sleep(_GATHERING)
                    failures = 0
                    while not await self._send_all(http):
                        failures += 1
                        await asyncio.sleep(backoff(failures, 1.0, _LONGEST_PAUSE))
                    self._has_spans.clear()
            finally:
                with anyio.move_on_after(_LAST_TRY, shield=True):
                    await self._send_all(http)

    async def _send_all(self, http: aiohttp.ClientSession) -> bool:
        """Gives False if a batch is to be tried again."""
        while self._batch or self._waiting:
            if not self._batch:
                self._batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]
            body = await asyncio.to_thread(_encode, self._resource, self._batch)
            headers = {"Content-Type": "application/json"}
            try:
                async with http.post(self._url, data=body, headers=headers, allow_redirects=False) as reply:
                    status = reply.status
            except (aiohttp.ClientError, TimeoutError) as error:
                self._note(str(error) or "no answer in time")
                return False
            self._note(None if 200 <= status < 300 else f"HTTP {status}")
            if status in _WORTH_A_RETRY:
                return False
            self._batch = []
        return True

    def _note(self, failure: str | None) -> None:
        if failure and not self._is_failing:
            advice = "--otlp-endpoint must name a collector that takes OTLP over HTTP, usually on port 4318"
            logger.warning("spans do not reach %s: %s. %s", self._url, failure, advice)
        elif self._is_failing and not failure:
            logger.info("spans reach %s again", self._url)
        self._is_failing = failure is not None


def _encode(resource: Attributes, batch: Sequence[Traced]) -> bytes:
    spans = [
        {
            "traceId": trace,
            "spanId": span.id,
            "parentSpanId": span.parent,
            "name": span.name,
            "kind": _SERVER_KIND,
            "startTimeUnixNano": str(span.start),
            "endTimeUnixNano": str(span.end),
            "attributes": _listed(span.attributes | ({"error.type": span.error} if span.error else {})),
            "status": {"code": _ERROR_STATUS} if span.error else {},
        }
        for trace, span in batch
    ]
    scoped = {"scope": {"name": "aiokt", "version": VERSION}, "spans": spans}
    group = {"resource": {"attributes": _listed(resource)}, "scopeSpans": [scoped]}
    return json.dumps({"resourceSpans": [group]}).encode()


def _listed(attributes: Attributes) -> list[object]:
    return [{"key": key, "value": _typed(value)} for key, value in attributes.items()]


def _typed(value: str | int | bool) -> dict[str, str | bool]:
    if isinstance(value, bool):
        return {"boolValue": value}
    return {"stringValue": value} if isinstance(value, str) else {"intValue": str(value)}
