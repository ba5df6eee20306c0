"""`kt.Batch`: a map that the gateway keeps on disk, and that outlives whoever spawned it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack, overload

from aiokt._blocking import iterate, run
from aiokt._client.batches.stored import RemoteBatch
from aiokt._client.connection.repeating import SessionSource
from aiokt._client.modes import Awaited, Blocking, Mode
from aiokt.wire.errors import CallTimeout, JobNotFound, SerializationError
from aiokt.wire.schema.batches import BatchProgress

if TYPE_CHECKING:
    from aiokt._client.batches.results import BatchResults

R = TypeVar("R", covariant=True)


class ResultOptions(TypedDict, total=False):
    ordered: bool
    with_inputs: bool
    return_exceptions: bool
    progress: bool


class Batch(Generic[R, Mode]):
    """`created` is in seconds since the epoch."""

    def __init__(
        self, client: SessionSource, namespace: str, row: dict[str, Any], awaitable: bool, unpickle: bool
    ) -> None:
        self.name: str = row["name"]
        self.service: str = row["service"]
        self.method: str = row["method"]
        self.created: float = row["created"]
        self.async_ = awaitable
        self._remote = RemoteBatch(client, namespace, row)
        self._unpickle = unpickle

    def __repr__(self) -> str:
        return f"<aiokt.Batch {self.name} of {self.service}{self.method and '.'}{self.method}>"

    @overload
    def progress(self: "Batch[Any, Awaited]") -> Coroutine[Any, Any, BatchProgress]: ...
    @overload
    def progress(self: "Batch[Any, Blocking]") -> BatchProgress: ...
    def progress(self) -> Any:
        """How many of its items are in each state."""
        return self._in_mode(self._progress(wait=False))

    @overload
    def wait(
        self: "Batch[Any, Awaited]", timeout: float | None = None
    ) -> Coroutine[Any, Any, BatchProgress]: ...
    @overload
    def wait(self: "Batch[Any, Blocking]", timeout: float | None = None) -> BatchProgress: ...
    def wait(self, timeout: float | None = None) -> Any:
        """Wait until every item has ended, however. Giving up does not cancel it."""
        return self._in_mode(self._wait(timeout))

    @overload
    def results(
        self: "Batch[Any, Awaited]", **options: Unpack[ResultOptions]
    ) -> AsyncGenerator[Any, None]: ...
    @overload
    def results(
        self: "Batch[Any, Blocking]", **options: Unpack[ResultOptions]
    ) -> Generator[Any, None, None]: ...
    def results(self, **options: Unpack[ResultOptions]) -> Any:
        """Each item's result, from the start, as they come. The options are those of `map`."""
        if unknown := options.keys() - ResultOptions.__optional_keys__:
            known = ", ".join(sorted(ResultOptions.__optional_keys__))
            raise TypeError(f"results has no option {min(unknown)!r}; it takes {known}")
        if self._remote.codec.startswith("pickle") and not self._unpickle:
            raise SerializationError(
                f"the results of the batch {self.name} are pickles, and loading one runs code. "
                'If you trust its service, use client.batch(name, serialization="pickle")'
            )
        from aiokt._client.batches.results import BatchResults

        results = BatchResults(self._remote, **options)
        return _each_result(results) if self.async_ else _each_result_blocking(results)

    @overload
    def retry_failed(self: "Batch[Any, Awaited]") -> Coroutine[Any, Any, None]: ...
    @overload
    def retry_failed(self: "Batch[Any, Blocking]") -> None: ...
    def retry_failed(self) -> Any:
        """Queue again the items that have failed or were cancelled, each with all its retries."""
        return self._in_mode(self._retry_failed())

    @overload
    def cancel(self: "Batch[Any, Awaited]") -> Coroutine[Any, Any, None]: ...
    @overload
    def cancel(self: "Batch[Any, Blocking]") -> None: ...
    def cancel(self) -> Any:
        """Cancel the items that have not ended. The results of the others stay."""
        return self._in_mode(self._remote.ask("cancel"))

    @overload
    def delete(self: "Batch[Any, Awaited]") -> Coroutine[Any, Any, None]: ...
    @overload
    def delete(self: "Batch[Any, Blocking]") -> None: ...
    def delete(self) -> Any:
        """Cancel it, remove its inputs and results, and free its name."""
        return self._in_mode(self._delete())

    def _in_mode(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine if self.async_ else run(coroutine)

    async def _progress(self, *, wait: bool) -> BatchProgress:
        return self._remote.progress_in(await self._remote.ask("progress", wait=wait), waiting=wait)

    async def _wait(self, limit: float | None) -> BatchProgress:
        progress = await self._progress(wait=False)
        try:
            async with asyncio.timeout(limit) as timeout:
                while not progress.has_ended:
                    progress = await self._progress(wait=True)
        except TimeoutError:
            if not timeout.expired():
                raise
            raise CallTimeout(f"the batch {self.name} has not ended after {limit:g} s, and goes on") from None
        return progress

    async def _retry_failed(self) -> None:
        await self._remote.ask("retry", step=(await self._remote.ask("progress"))["step"])

    async def _delete(self) -> None:
        with contextlib.suppress(JobNotFound):
            await self._remote.ask("delete")


async def _each_result(results: "BatchResults") -> AsyncGenerator[Any, None]:
    async with contextlib.aclosing(results.pages()) as pages:
        async for page in pages:
            for outcome in page:
                yield results.value(outcome)


def _each_result_blocking(results: "BatchResults") -> Generator[Any, None, None]:
    with contextlib.closing(iterate(results.pages())) as pages:
        for page in pages:
            yield from map(results.value, page)
