"""What one who follows a deploy is told: its lines, its warnings, its progress and its outcome."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aiokt_gateway.control.log_readers import Feed, Line
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.service import Service
from aiokt_gateway.store.log_runs import Position

Report = dict[str, Any]

_PROGRESS_EVERY = 1.0


async def first_reports(
    service: Service, id: str | None, after: Position | None, warnings: Sequence[str]
) -> AsyncIterator[Report]:
    output = service.log_buffer.output
    if after is not None:
        await (missed := await output.history()).keep_after(after)
        async for batch in missed.batches():
            if report := deploy_lines(batch):
                yield report
    elif id is not None:
        yield {"position": dict(output.position)}
    for warning in warnings:
        yield {"warning": warning}


async def reports_until_done(
    service: Service, pending: PendingDeploy, lines: Feed, *, with_warnings: bool
) -> AsyncIterator[Report]:
    told = 0
    while told < len(pending.warnings) or not pending.done.is_set():
        if told < len(pending.warnings):
            if with_warnings:
                yield {"warning": pending.warnings[told]}
            told += 1
        elif report := await _next_report(service, pending, lines):
            yield report


async def outcome_of(service: Service, pending: PendingDeploy, *, wait: bool = True) -> None:
    """Without `wait`, only until it is stored."""
    await (pending.done.wait() if wait else service.until(lambda: service.saved or pending.done.is_set()))
    service.check_attended()
    if pending.error is not None:
        raise pending.error


def deploy_lines(batch: list[Line]) -> Report | None:
    # What the old revision prints for its callers meanwhile is no news of this deploy.
    own = [line for line in batch if "request_id" not in line]
    return {"lines": own} if own else None


async def _next_report(service: Service, pending: PendingDeploy, lines: Feed) -> Report | None:
    if not lines.pending:
        waits = [asyncio.create_task(event.wait()) for event in (pending.done, lines)]
        try:
            await asyncio.wait(waits, timeout=_PROGRESS_EVERY, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
    if lines.pending:
        return deploy_lines(lines.take())
    if pending.done.is_set():
        return None
    causes = {cause for replica in service.replicas.values() if (cause := replica.cause)}
    return {"progress": news} if (news := pending.news(causes)) else None
