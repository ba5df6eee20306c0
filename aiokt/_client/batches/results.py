"""Reading a batch's results, a page at a time. Each item is given once, even if it is retried meanwhile."""

import asyncio
import contextlib
import importlib
import reprlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from aiokt._client.batches.stored import RemoteBatch
from aiokt.wire.calls.batch_inputs import StoredInputs
from aiokt.wire.codecs import Payload, decode, decode_call
from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.errors import JobCancelled, SerializationError
from aiokt.wire.schema.batches import RUN_BYTES, RUN_ITEMS, BatchProgress

Stored = tuple[int, bool, Any]  # an index, whether it failed, and its value or failure. None if cancelled
Outcome = tuple[Stored, bytes | None]  # with its arguments, if they are to be shown


class BatchResults:
    def __init__(
        self,
        batch: RemoteBatch,
        *,
        ordered: bool = True,
        with_inputs: bool = False,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> None:
        self._batch = batch
        self._ordered = ordered
        self._with_inputs = with_inputs
        self._return_exceptions = return_exceptions
        self._shows_progress = progress
        self._inputs = StoredInputs(batch.read_run)
        self._progress: BatchProgress

    def value(self, outcome: Outcome) -> Any:
        (item, failed, data), arguments = outcome
        try:
            result = self._error(data) if failed else decode(data, self._batch.codec)
        except SerializationError as error:
            result, failed = error, True
        given = None if arguments is None else _as_given(arguments, self._batch.codec)
        if failed:
            shown = "" if arguments is None else f": {reprlib.repr(given)}"
            with contextlib.suppress(AttributeError, TypeError):  # its class may be frozen
                result.add_note(f"This was input {item} of the batch {self._batch.name}{shown}")
            if not self._return_exceptions:
                raise result
        return (given, result) if self._with_inputs else result

    def _error(self, failure: bytes | None) -> Exception:
        return self._cancelled("before this item ended") if failure is None else unpack_failure(failure)

    def _cancelled(self, when: str) -> JobCancelled:
        cause = f", since {self._progress.trouble}" if self._progress.trouble else ""
        return JobCancelled(
            f"the batch {self._batch.name} was cancelled {when}{cause}. retry_failed() lets it go on"
        )

    async def pages(self) -> AsyncGenerator[list[Outcome], None]:
        self._progress = self._batch.progress_in(await self._batch.ask("progress"))
        with contextlib.ExitStack() as stack:
            if self._shows_progress:
                bar = await asyncio.to_thread(importlib.import_module, "aiokt._client.console.progress")
                stack.enter_context(bar.showing(self._batch.name, self._counts))
            async with contextlib.aclosing(self._stored_pages()) as stored_pages:
                async for stored in stored_pages:
                    page, size = list[Outcome](), 0
                    for each in stored:
                        is_shown = self._with_inputs or (each[1] and not self._return_exceptions)
                        page.append((each, arguments := await self._inputs.at(each[0]) if is_shown else None))
                        if arguments and (size := size + len(arguments)) >= RUN_BYTES:
                            yield page
                            page, size = [], 0
                    yield page
        if not self._progress.has_all_inputs:
            raise self._cancelled("before it had all its inputs")

    def _counts(self) -> tuple[int, int, int | None]:
        now = self._progress
        return now.succeeded + now.failed, now.failed, now.total if now.has_all_inputs else None

    async def _stored_pages(self) -> AsyncGenerator[list[Stored], None]:
        place, given = 0, bytearray()
        while True:
            answer = await self._batch.ask("results", place=place, ordered=self._ordered)
            self._progress = self._batch.progress_in(answer, waiting=True)
            outcomes: list[tuple[int, bool, Payload]] = answer["outcomes"]
            if self._ordered:
                found = {each[0]: each for each in outcomes}
                yield [found.get(item) or (item, True, None) for item in range(place, answer["place"])]
            else:
                given.extend(bytes(self._progress.total - len(given)))
                yield list(_once_each(outcomes, given))
            is_at_end = place >= self._progress.total if self._ordered else answer["place"] == place
            if is_at_end and self._progress.has_ended:
                break
            place = answer["place"]
        for first in range(0, len(given) if 0 in given else 0, RUN_ITEMS):
            yield [
                (item, True, None)
                for item, was in enumerate(given[first : first + RUN_ITEMS], first)
                if not was
            ]


def _once_each(outcomes: list[Stored], given: bytearray) -> Iterator[Stored]:
    for outcome in outcomes:
        if not given[outcome[0]]:
            given[outcome[0]] = True
            yield outcome


def _as_given(arguments: bytes, codec: str) -> Any:
    """An item's input: its one argument, or a tuple of several."""
    row, _ = decode_call(arguments, codec)
    return row[0] if len(row) == 1 else row
