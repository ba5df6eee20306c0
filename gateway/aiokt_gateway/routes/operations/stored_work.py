"""Jobs and batches as the dashboard shows them: a page at a time, with their failures as text."""

import asyncio
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.codecs.failures import failure_text
from aiokt.wire.errors import JobNotFound
from aiokt.wire.schema.rules import require
from aiokt_gateway.control.failure_log import failure_fields, shortened
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.jobs import State, job_row
from aiokt_gateway.routes.operations.logs import LINE_LIMIT
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.store.jobs import StoredJob

_PAGE = 50
_BATCHES = 100
_LINES = 500
_SKIP_LIMIT = 10_000


@operation("jobs.page", scope="deploy")
async def page_of_jobs(
    context: OperationContext, name: str | None = None, state: State | None = None, before: int | None = None
) -> Any:
    """The newest first. `next` is the `before` of the next page, if there is one."""
    require(before is None or 0 <= before < 2**63, "before must be the `next` of a page")
    store = context.gateway.jobs.store
    jobs = await store.newest(context.namespace, name, _PAGE + 1, state, before)
    rows = await asyncio.gather(*(_with_failure(context, job) for job in jobs[:_PAGE]))
    return {
        "totals": await store.totals(context.namespace, name),
        "jobs": [{key: value for key, value in row.items() if key != "traceback"} for row in rows],
        "next": jobs[_PAGE - 1].number if len(jobs) > _PAGE else None,
    }


@operation("jobs.describe", scope="deploy")
async def describe_job(context: OperationContext, id: str) -> Any:
    store = context.gateway.jobs.store
    job = await store.get(context.namespace, id)
    output, _ = await store.output(job, 0)
    return await _with_failure(context, job) | {
        "request_id": job.settings.request_id or job.id,
        "retries": job.settings.retries,
        "timeout": job.settings.timeout,
        "replicas": list(job.holders),
        **await asyncio.to_thread(last_lines, output),
    }


def last_lines(output: list[Any]) -> dict[str, Any]:
    """Only what is shown is split, since a job may have millions of lines."""
    shown: list[dict[str, Any]] = []
    for at, source, text in reversed(output):
        if not (room := _LINES - len(shown)):
            break
        shown += [
            {"time": at, "replica": source, "text": shortened(line.decode(errors="replace"), LINE_LIMIT)}
            for line in reversed(text.rsplit(b"\n", room)[-room:])
        ]
    return {"lines": shown[::-1], "line_count": sum(text.count(b"\n") + 1 for _, _, text in output)}


async def _with_failure(context: OperationContext, job: StoredJob) -> dict[str, Any]:
    row = job_row(context, job)
    try:
        outcome = await context.gateway.jobs.store.outcome(job) if job.state == "failed" else None
    except JobNotFound:  # it was retried or deleted meanwhile
        return row
    return row | failure_fields(*failure_text(outcome)) if outcome else row


def _newest_batches(parts: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    batches = (batch for part in parts for batch in part)
    return sorted(batches, key=lambda batch: batch["created"], reverse=True)[:_BATCHES]


@operation("batches.overview", scope="deploy", merge=_newest_batches)
async def batches_overview(context: OperationContext, name: str | None = None) -> Any:
    """Only a batch's owner knows what runs, and how fast."""
    batches = context.gateway.batches
    return [
        {
            **{key: getattr(batch, key) for key in ("id", "name", "service", "method", "created")},
            **dataclass_codec.dump(batches.progress(batch)),
            "step": batch.steps,
            "idle_since": batch.idle_since,
            "rate": batches.rate(batch),
        }
        for batch in await batches.store.newest(context.namespace, name, _BATCHES)
        if context.answers_for(batch.service_key)
    ]


@operation("batches.failures", scope="deploy")
async def failed_items(context: OperationContext, name: str, id: str, skip: int = 0) -> Any:
    require(0 <= skip <= _SKIP_LIMIT, f"only the first {_SKIP_LIMIT:,} failed items can be listed here")
    store = context.gateway.batches.store
    batch = await store.get(context.key(name), id)
    return [
        {"item": item, "request_id": f"{batch.name}-{item}", **failure_fields(*failure_text(failure))}
        for item, failure in await store.failures(batch, skip, _PAGE)
    ]
