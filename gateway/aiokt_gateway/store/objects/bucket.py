"""A bucket, through obstore. Every wait ends, and every failure is a TransientError that names the bucket."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import anyio
import obstore
from obstore.exceptions import NotFoundError, PermissionDeniedError, UnauthenticatedError
from obstore.store import from_url

from aiokt.wire.errors import Error, TransientError
from aiokt.wire.storage.bucket_errors import cause_of, check_settings
from aiokt_gateway.settings import SharedState

if TYPE_CHECKING:
    from obstore.store import RetryConfig

TIMEOUT = 8.0  # for one request, and a second more for each MiB that it carries
REQUESTS_AT_ONCE = 32
_MIB = 1 << 20
_PART = 5 * _MIB  # the least that S3 takes. It takes 10,000 of them, which is more than a blob may have
_PARTS_AT_ONCE = 2
_LARGE_AT_ONCE = 4  # objects of over a MiB, which bounds the memory that transfers take
PAGE = 1000
_LINKS_LAST = timedelta(minutes=15)
_PAUSE = 1.0  # after a failure, in which requests fail at once, or a queue of them would each wait its turn
_RETRIES: "RetryConfig" = {
    "max_retries": 4,
    "retry_timeout": timedelta(seconds=3),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=1), "base": 2},
}


class ListedObject(NamedTuple):
    path: str
    size: int
    written: float


async def check_bucket(shared: SharedState) -> None:
    """Raises an Error with the cause unless the bucket lets us list, write, read and delete."""
    bucket = await asyncio.to_thread(Bucket, shared.bucket_url)
    path = f"probes/{secrets.token_hex(8)}"
    await bucket.list("probes")  # first, since some servers make a mistyped bucket when it is written to
    await bucket.put(path, b"probe")
    found = await bucket.get(path)
    await bucket.delete(path)
    if found != b"probe":
        raise Error(f"the bucket {bucket.url} does not give back what was just written to it")


class Bucket:
    def __init__(self, url: str) -> None:
        check_settings(url)
        self.url = url
        try:
            # Any `client_options` would replace those that the provider's variables set.
            self._store = from_url(url, retry_config=_RETRIES)
        except Exception as error:
            raise Error(f"the bucket {url} cannot be used: {cause_of(error)}") from None
        self._requests = asyncio.Semaphore(2 * REQUESTS_AT_ONCE)
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._failure, self._failed_at = "", -math.inf

    async def put(self, path: str, data: bytes) -> None:
        async with self._request(len(data)):
            await obstore.put_async(self._store, path, data, use_multipart=False)

    async def put_file(self, path: str, source: Path) -> None:
        size = (await anyio.Path(source).stat()).st_size
        async with self._memory_for(size):
            if size <= _PART:
                await self.put(path, await anyio.Path(source).read_bytes())
                return
            in_flight = _PART * _PARTS_AT_ONCE
            async with await anyio.open_file(source, "rb") as file, self._request(in_flight) as timeout:

                async def parts() -> AsyncIterator[bytes]:
                    while part := await file.read(_PART):
                        timeout.deadline = anyio.current_time() + _time_for(in_flight)
                        yield part

                await obstore.put_async(
                    self._store, path, parts(), chunk_size=_PART, max_concurrency=_PARTS_AT_ONCE
                )

    async def get(self, path: str, span: range | None = None) -> bytes | None:
        """None if there is no such object."""
        async with self._request(len(span or ())):
            with contextlib.suppress(FileNotFoundError, NotFoundError):
                if span:
                    return bytes(
                        await obstore.get_range_async(self._store, path, start=span.start, end=span.stop)
                    )
                return bytes(await (await obstore.get_async(self._store, path)).bytes_async())
        return None

    async def parts(self, listed: ListedObject) -> AsyncGenerator[tuple[int, bytes, bool], None]:
        """Each with its offset and whether it is the last. They break off if the object goes."""
        async with self._memory_for(listed.size):
            for start in range(0, listed.size or 1, _PART):
                span = range(start, min(start + _PART, listed.size))
                if (data := await self.get(listed.path, span)) is None:
                    return
                yield start, data, span.stop == listed.size

    async def links(self, paths: Sequence[str]) -> Sequence[str]:
        """Not through `_request`: credentials that cannot sign are no reason to pause all else."""
        try:
            with anyio.fail_after(TIMEOUT):
                return await obstore.sign_async(cast(Any, self._store), "GET", paths, _LINKS_LAST)
        except Exception as error:
            raise Error(f"no URL can be signed for the bucket {self.url}: {cause_of(error)}") from None

    async def delete(self, path: str) -> None:
        async with self._request():
            with contextlib.suppress(FileNotFoundError, NotFoundError):
                await obstore.delete_async(self._store, path)

    async def folders(self, folder: str) -> list[str]:
        async with self._request():
            found = await obstore.list_with_delimiter_async(self._store, folder)
        return [path.rstrip("/").rpartition("/")[2] for path in found["common_prefixes"]]

    async def list(self, folder: str, starting: str = "") -> list[ListedObject]:
        """With `starting`, only those whose names begin with that, and are longer."""
        found, prefix = [], f"{folder}/{starting}" if starting else ""
        async with self._request() as timeout:
            async for page in obstore.list(self._store, folder, offset=prefix or None, chunk_size=PAGE):
                timeout.deadline = anyio.current_time() + TIMEOUT
                found += [
                    ListedObject(each["path"], each["size"], each["last_modified"].timestamp())
                    for each in page
                    if each["path"].startswith(prefix)
                ]
                paths = [each["path"] for each in page] if prefix else []
                if paths and not paths[-1].startswith(prefix) and paths == sorted(paths):
                    break  # a few kinds of bucket list in no order, and are read to the end
        return found

    def _memory_for(self, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        return self._large if size > _MIB else contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def _request(self, size: int = 0) -> AsyncIterator[anyio.CancelScope]:
        async with self._requests:
            if time.monotonic() - self._failed_at < _PAUSE:
                raise TransientError(self._failure)
            try:
                with anyio.fail_after(_time_for(size)) as timeout:
                    yield timeout
            except Exception as error:  # obstore raises built-in classes as well as its own
                silence = f"it gave no answer in {_time_for(size):.0f} s"
                cause = silence if isinstance(error, TimeoutError) else cause_of(error)
                failure = f"the bucket {self.url} cannot be used: {cause}"
                if not isinstance(error, PermissionDeniedError | UnauthenticatedError):  # these come at once
                    self._failure, self._failed_at = failure, time.monotonic()
                raise TransientError(failure) from None


def _time_for(size: int) -> float:
    return TIMEOUT + size / _MIB
