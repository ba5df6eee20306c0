"""Every line that the pod's processes write, on its way to the gateway and to the server's stdout.

A gateway may die with lines that it has not stored, so each new session is sent the latest again.
"""

import contextlib
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from aiokt.wire.protocol.channel import Channel
from aiokt.wire.schema.status import REQUEST_ID_LIMIT, dropped_lines
from aiokt_pod.logs.lines import LINE_COST, LINE_LIMIT, batches

_KEPT_BYTES = 4 * 1024 * 1024
_RESENT_BYTES = 1024 * 1024


class _Backlog:
    """Batches that wait for a reader. Past a size, the oldest make way."""

    def __init__(self, limit: int = _KEPT_BYTES) -> None:
        self._limit = limit
        self._batches: deque[tuple[int, list[list[Any]]]] = deque()
        self._size = 0
        self.dropped = 0

    def __iter__(self) -> Iterator[list[list[Any]]]:
        return (entries for _, entries in self._batches)

    def __bool__(self) -> bool:
        return bool(self._batches)

    def add(self, entries: list[list[Any]]) -> None:
        size = sum(len(entry[3]) + LINE_COST for entry in entries)
        self._batches.append((size, entries))
        self._size += size
        while self._size > self._limit:
            self.dropped += len(self._pop())

    def take(self) -> list[list[Any]]:
        if dropped := self.dropped:
            self.dropped = 0
            return [[time.time(), None, None, dropped_lines(dropped)]]
        return self._pop()

    def _pop(self) -> list[list[Any]]:
        size, entries = self._batches.popleft()
        self._size -= size
        return entries


class LogPublisher:
    def __init__(self, stdout: int = 1) -> None:
        self._gateway: Channel | None = None
        self._unsent = _Backlog()
        self._sent = _Backlog(_RESENT_BYTES)
        self._source = secrets.token_hex(6)
        self._unprinted = _Backlog()
        self._printable = threading.Condition()
        self._closed = False
        self._printer = threading.Thread(target=self._print, args=(stdout,), name="stdout", daemon=True)
        self._printer.start()

    def add(self, lines: list[str], rank: int | None = None, request_id: str | None = None) -> None:
        now, request_id = time.time(), request_id[:REQUEST_ID_LIMIT] if request_id else None
        for batch in batches(lines, overhead=32 + 4 * len(request_id or "")):
            entries = [[now, rank, request_id, line] for line in batch]
            self._unsent.add(entries)
            self.flush()
            with self._printable:
                self._unprinted.add(entries)
                self._printable.notify()

    def say(self, text: str) -> None:
        """Add text of the server's own."""
        lines = text.encode(errors="replace").splitlines() or [b""]
        self.add([line[:LINE_LIMIT].decode(errors="ignore") for line in lines])

    def send_to(self, gateway: Channel | None) -> None:
        self._gateway = gateway
        if gateway is not None:
            gateway.endpoint.note("numbering", [self._source, self._sent.dropped + 1])
            for entries in self._sent:
                gateway.endpoint.note("lines", entries)

    def flush(self) -> None:
        # Not into a session that has no link: if the gateway has restarted, it is never resumed.
        while self._unsent and (gateway := self._gateway) and gateway.carrier and not gateway.congested():
            entries = self._unsent.take()
            self._sent.add(entries)
            gateway.endpoint.note("lines", entries)

    def close(self, timeout: float = 1.0) -> None:
        """Blocks until all is printed, or for `timeout` seconds if no one reads it."""
        with self._printable:
            self._closed = True
            self._printable.notify()
        self._printer.join(timeout)

    def _print(self, stdout: int) -> None:
        while True:
            with self._printable:
                self._printable.wait_for(lambda: self._unprinted or self._closed)
                if not self._unprinted:
                    return
                entries = self._unprinted.take()
            data = "".join(
                f"{text}\n" if rank is None else f"(rank {rank}) {text}\n" for _, rank, _, text in entries
            ).encode()
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(stdout, data) :]
