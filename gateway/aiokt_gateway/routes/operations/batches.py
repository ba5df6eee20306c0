"""Making batches, and asking after them. Whoever may call and knows a batch's name may use that batch.

Its name gives its `id`, which tells it from a later batch of that name. `name` is its service's.
An API key's names are stored under a prefix, so it knows of no batch but its own.
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.errors import ProtocolError, ServiceNotFound
from aiokt.wire.protocol.frames import CALL, REQUESTS, fault
from aiokt.wire.schema.batches import RUN_ITEMS, VALUE_LIMIT, BatchSettings, check_batch_name
from aiokt_gateway.control.service import Service
from aiokt_gateway.routes.operations.api_keys import (
    allowed_of,
    check_stored_work,
    given_name,
    shown_outcome,
    shown_progress,
    stored_name,
)
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.data import keep_refs
from aiokt_gateway.routes.operations.pools import admit_code
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.store.batch_tables import not_found
from aiokt_gateway.store.batches import InputRun, StoredBatch

_OPTIONS = frozenset({"codec", "affinity", "model_id", "priority", "run_timeout", "code"})
_LIST_LIMIT = 10_000
_WAIT = 1.0  # then whoever waits is told how it stands, and asks again
_SHOWN = ("id", "service", "method", "created")


@operation("batches.open", scope="call", for_api_keys=True)
async def open_batch(
    context: OperationContext, name: str, batch: str, method: str, settings: BatchSettings
) -> Any:
    check_batch_name(batch)
    check_batch_name(batch := stored_name(context, batch))  # or the namespace could not ask for it
    _check_settings(name, batch, method, settings)
    check_stored_work(context, settings.options, settings.retries)
    code = admit_code(context, name, settings.options)
    batches, key = context.gateway.batches, context.key(name)
    service = _taking_items(context, name)
    if service.spec.distribution:
        raise ValueError(f"a batch is for replicas, but {name} is distributed; spawn a job for each input")
    created, prefix = service.record.created, stored_name(context, "")
    opened = await batches.change(
        key, lambda store: store.open(key, created, batch, method, settings, prefix)
    )
    await keep_refs(context, code, "batch", f"{name}/{opened.id}")
    return _row(context, opened)


def _taking_items(context: OperationContext, name: str) -> Service:
    try:
        return context.gateway.batches.service(context.key(name))
    except ServiceNotFound:
        raise context.not_found(name) from None


async def _check_is_own(context: OperationContext, name: str, id: str) -> None:
    if context.principal.api_key is not None:
        batch = await context.gateway.batches.store.get(context.key(name), id)
        if not (batch.name or "").startswith(context.principal.api_key.prefix):
            raise not_found(context.namespace)


def _check_settings(name: str, batch: str, method: str, settings: BatchSettings) -> None:
    if unknown := settings.options.keys() - _OPTIONS:
        raise ValueError(f"a batch cannot have the option {min(unknown)!r:.50}")
    if problem := fault([CALL, 1, name, method, batch, settings.options, None], REQUESTS):
        raise ProtocolError(problem)
    if len(settings.backoff) not in (0, 2) or not all(0 <= pause < math.inf for pause in settings.backoff):
        raise ValueError("a batch's backoff must be two numbers of seconds")


@operation("batches.add", scope="call", for_api_keys=True)
async def add(
    context: OperationContext,
    name: str,
    id: str,
    first: int,
    run: bytes,
    last: bool,
    refs: tuple[str, ...] = (),
) -> Any:
    """Inputs that are not the very next are not `taken`. Their sender compares them with those here.

    So it does when an API key's rate limit had room for only the first few.
    """
    items = plain.unpack(run)
    if not (
        type(items) is list
        and len(items) <= RUN_ITEMS
        and all(type(item) is bytes and len(item) <= VALUE_LIMIT for item in items)
    ):
        raise ProtocolError(f"a run holds up to {RUN_ITEMS} values of up to {VALUE_LIMIT >> 20} MiB")
    batches, key = context.gateway.batches, context.key(name)
    await _check_is_own(context, name, id)
    _taking_items(context, name)
    admit_code(context, name, {})
    is_whole = (count := await allowed_of(context, name, len(items))) == len(items)
    if not is_whole:
        run, last = plain.pack(items[:count]), False
    if refs:
        await batches.store.get(key, id)
        await keep_refs(context, refs, "batch", f"{name}/{id}")
    async with batches.as_owner(key) as store:
        batch, taken = await store.add_inputs(key, id, InputRun(first, run), count, last=last)
    batches.changed(batch)
    return {**_row(context, batch), "taken": taken and is_whole}


@operation("batches.inputs", scope="call", for_api_keys=True)
async def inputs(context: OperationContext, name: str, id: str, item: int) -> Any:
    await _check_is_own(context, name, id)
    store = context.gateway.batches.store
    return list(await store.inputs(await store.get(context.key(name), id), item))


@operation("batches.get", scope="call", for_api_keys=True)
async def get(context: OperationContext, batch: str) -> Any:
    check_batch_name(batch)
    return _row(
        context, await context.gateway.batches.store.named(context.namespace, stored_name(context, batch))
    )


@operation("batches.list", scope="deploy")
async def newest(context: OperationContext, service: str | None = None, limit: int = 100) -> Any:
    if not 0 <= limit <= _LIST_LIMIT:
        raise ValueError(f"limit must be from 0 to {_LIST_LIMIT}, not {limit}")
    batches = await context.gateway.batches.store.newest(context.namespace, service, limit)
    return [_row(context, batch) for batch in batches]


@operation("batches.progress", scope="call", for_api_keys=True)
async def progress(context: OperationContext, name: str, id: str, wait: bool = False) -> Any:
    await _check_is_own(context, name, id)
    batches = context.gateway.batches

    async def look() -> tuple[Any, bool]:
        batch = await batches.store.get(context.key(name), id)
        found = shown_progress(context, batches.progress(batch))
        return {"progress": dataclass_codec.dump(found), "step": batch.steps}, found.has_ended or not wait

    return await _watch(context, id, look)


@operation("batches.results", scope="call", for_api_keys=True)
async def results(context: OperationContext, name: str, id: str, place: int, ordered: bool) -> Any:
    await _check_is_own(context, name, id)
    batches = context.gateway.batches

    async def look() -> tuple[Any, bool]:
        batch, page = await batches.store.page(context.key(name), id, max(place, 0), ordered=ordered)
        found = shown_progress(context, batches.progress(batch))
        if context.principal.api_key is not None:
            shown = [
                (at, failed, shown_outcome(context, each, failed=failed))
                for at, failed, each in page.outcomes
            ]
            page = page._replace(outcomes=shown)
        return {
            "progress": dataclass_codec.dump(found),
            **page._asdict(),
        }, found.has_ended or page.place > place

    return await _watch(context, id, look)


async def _watch(context: OperationContext, id: str, look: Callable[[], Awaitable[tuple[Any, bool]]]) -> Any:
    """`look` gives an answer, and whether that is the one awaited."""
    deadline = anyio.current_time() + _WAIT
    while True:
        changed = context.gateway.batches.next_change(id)
        answer, is_awaited = await look()
        if is_awaited or anyio.current_time() >= deadline:
            return answer
        with anyio.CancelScope(deadline=deadline):
            await changed.wait()


@operation("batches.retry", scope="call", for_api_keys=True, audited="name id")
async def retry(context: OperationContext, name: str, id: str, step: int) -> None:
    """Of the items that had failed by `step`, so that to ask twice is not to run them twice."""
    batches, key = context.gateway.batches, context.key(name)
    admit_code(context, name, {})
    await _check_is_own(context, name, id)
    created = _taking_items(context, name).record.created
    if (api_key := context.principal.api_key) is not None:
        batch = await batches.store.get(key, id)
        again = batch.failed + (batch.unfinished if batch.stopped else 0)
        api_key.charge(again - await allowed_of(context, name, again))  # they cannot be retried in part
    await batches.change(key, lambda store: store.retry(key, id, created, step))


@operation("batches.cancel", scope="call", for_api_keys=True, audited="name id")
async def cancel(context: OperationContext, name: str, id: str) -> None:
    await _check_is_own(context, name, id)
    key = context.key(name)
    await context.gateway.batches.change(key, lambda store: store.stop(key, id, "cancelled"))


@operation("batches.delete", scope="call", for_api_keys=True, audited="name id")
async def delete(context: OperationContext, name: str, id: str) -> None:
    batches, key = context.gateway.batches, context.key(name)
    await _check_is_own(context, name, id)
    await batches.change(key, lambda store: store.delete(key, id))
    await context.gateway.data.registry.release(context.namespace, "batch", f"{name}/{id}")
    await batches.store.remove_deleted()


def _row(context: OperationContext, batch: StoredBatch) -> dict[str, Any]:
    inputs = {"total": batch.total, "sealed": bool(batch.sealed), "stopped": batch.stopped}
    shown = {name: getattr(batch, name) for name in _SHOWN} | {"name": given_name(context, batch.name or "")}
    return {**shown, "codec": batch.settings.codec, **inputs}
