"""Stored work that is an API key's: the names that keep it apart, and its share of the key's rate limit."""

import asyncio
from dataclasses import replace
from typing import TypeVar

from aiokt.wire.errors import RateLimited
from aiokt.wire.protocol.frames import Options
from aiokt.wire.schema.batches import BatchProgress
from aiokt_gateway.routes.api_keys.key import UNWELL, shown_failure
from aiokt_gateway.routes.operations.context import OperationContext

T = TypeVar("T")


def stored_name(context: OperationContext, name: str) -> str:
    """Of a job or a batch. A key cannot name another's, and so two keys may use the same name."""
    key = context.principal.api_key
    return name if key is None else key.prefix + name


def given_name(context: OperationContext, stored: str) -> str:
    key = context.principal.api_key
    return stored if key is None else stored.removeprefix(key.prefix)


def check_stored_work(context: OperationContext, options: Options, retries: int) -> None:
    if (key := context.principal.api_key) is not None:
        key.check_work(options, retries)


def shown_outcome(context: OperationContext, outcome: T, *, failed: bool) -> T | bytes:
    is_hidden = failed and context.principal.api_key is not None
    return shown_failure(outcome) if is_hidden and isinstance(outcome, bytes) else outcome


def shown_progress(context: OperationContext, progress: BatchProgress) -> BatchProgress:
    """While items are left, the trouble is the service's. Otherwise it is the batch's own."""
    is_hidden = (
        progress.trouble and (progress.queued or progress.running) and context.principal.api_key is not None
    )
    return replace(progress, trouble=UNWELL) if is_hidden else progress


async def allowed_of(context: OperationContext, service: str, wanted: int, *, are_jobs: bool = True) -> int:
    """How many jobs, items or sessions the caller may add now. Raises RateLimited in place of giving none."""
    if (key := context.principal.api_key) is None:
        return wanted
    stats, allowed = context.running_service(service).api_keys[key.name], key.take(wanted)
    stats.jobs += allowed if are_jobs else 0
    stats.rate_limited += allowed < wanted
    if wanted and not allowed:
        await asyncio.sleep(key.pause_before_refusal())
        raise key.over_limit()
    return allowed


def over_limit(context: OperationContext) -> RateLimited:
    assert context.principal.api_key is not None
    return context.principal.api_key.over_limit()
