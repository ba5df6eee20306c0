"""Queueing a call as a job."""

import uuid
from typing import Any

from aiokt._client.calls.plan import CallPlan
from aiokt._client.console.output import notice
from aiokt._client.jobs import Job, ask_about_job
from aiokt.wire import codecs
from aiokt.wire.calls import job_values
from aiokt.wire.codecs import failures


async def spawn(
    plan: CallPlan, args: tuple[Any, ...], kwargs: dict[str, Any], awaitable: bool
) -> Job[Any, Any]:
    options, info = plan.options, plan.info
    if options.replica is not None:
        raise ValueError("a job may outlast any worker, so it cannot have a replica or be part of a session")
    if "pdb" in plan.attended:
        notice(f"skipped pdb=True for {plan.label}: a job has no terminal")
    job_id = options.job_id or uuid.uuid4().hex
    arguments = {
        "name": info.name,
        "id": job_id,
        "method": plan.method,
        "arguments": job_values.seal("arguments", {None: codecs.encode_call(args, kwargs, plan.codec)}),
        "settings": {
            "options": {name: value for name, value in plan.wire.items() if name != "logs"},
            "request_id": options.request_id or job_id,
            "retries": options.retries,
            "retry_on": [failures.kind_name(kind) for kind in options.retry_on],
            "timeout": options.timeout,
        },
    }
    row = await ask_about_job(plan.client, info.namespace, info.name, "jobs.spawn", arguments)
    return Job(plan.client, info.namespace, row, awaitable, plan.codec == "pickle")
