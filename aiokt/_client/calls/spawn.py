"""Queueing calls as jobs. Those of one tick of the loop that have the same settings go in one operation."""

import asyncio
import contextvars
import os
import warnings
from typing import TYPE_CHECKING, Any

from aiokt._client.calls.fingerprint import fingerprint
from aiokt._client.calls.plan import CallPlan
from aiokt._client.connection import repeating
from aiokt._client.connection.job_requests import FEATURE, ask_in_turn
from aiokt._client.console.output import notice
from aiokt._client.data.arguments import encode_noting_refs, stored_call
from aiokt._client.jobs import Job
from aiokt._client.options import CallOptions
from aiokt.wire.calls import job_values
from aiokt.wire.calls.request import Failed
from aiokt.wire.codecs import Payload, failures, plain
from aiokt.wire.errors import LimitExceeded

if TYPE_CHECKING:
    from aiokt._client.connection.session import ClientSession

_GROUP_JOBS, _GROUP_BYTES = 250, 48 * 1024


def settings_of(plan: CallPlan) -> dict[str, Any]:
    if plan.options.replica is not None:
        raise ValueError("a job may outlast any worker, so it cannot have a replica or be part of a session")
    if "pdb" in plan.attended:
        notice(f"skipped pdb=True for {plan.label}: a job has no terminal")
    return job_settings(plan.options, plan.wire)


def job_settings(options: CallOptions, wire: dict[str, Any]) -> dict[str, Any]:
    """Without those at their default, which an earlier gateway would refuse."""
    settings = {
        "options": {name: value for name, value in wire.items() if name not in ("logs", "run_timeout")},
        "request_id": options.request_id,
        "retries": options.retries,
        "retry_on": [failures.kind_name(kind) for kind in options.retry_on],
        "run_timeout": options.run_timeout,
        "backoff": options.backoff,
        "delay": options.delay,
    }
    return {name: value for name, value in settings.items() if value} | {"timeout": options.timeout}


class _SpawnGroup:
    def __init__(self, key: object, plan: CallPlan, settings: dict[str, Any], refs: list[str]) -> None:
        self._key, self._plan, self._settings, self._refs = key, plan, settings, refs
        self._jobs: list[tuple[str, bytes, str | None]] = []
        self._answers: list[asyncio.Future[Any]] = []
        self._size = 0
        self._task = asyncio.create_task(self._send(), context=contextvars.Context())
        self._task.add_done_callback(self._end)
        _forming[key] = self

    async def add(self, id: str, arguments: bytes, fingerprint: str | None) -> Any:
        """Gives the job's row, or the failure with which it was refused."""
        self._jobs.append((id, arguments, fingerprint))
        self._answers.append(answer := self._task.get_loop().create_future())
        self._size += len(id) + len(arguments)
        if len(self._jobs) >= _GROUP_JOBS or self._size >= _GROUP_BYTES:
            self._close()
        try:
            return await answer
        except asyncio.CancelledError:
            if all(each.cancelled() for each in self._answers):
                self._close()
                self._task.cancel()
            raise

    def _close(self) -> None:
        if _forming.get(self._key) is self:
            del _forming[self._key]

    async def _send(self) -> list[Any]:
        self._close()
        client, info = self._plan.client, self._plan.info
        return await repeating.repeat(client, info.namespace, self._ask, service=info.name, patient=True)

    async def _ask(self, session: "ClientSession") -> list[Any]:
        target: dict[str, Any] = {"name": self._plan.info.name, "method": self._plan.method}
        if FEATURE in session.welcome:
            asked = target | {"settings": self._settings, "jobs": self._jobs, "refs": self._refs}
            return list(await ask_in_turn(session, "jobs.add", asked))
        answers = []
        for id, arguments, _ in self._jobs:
            asked = target | {
                "id": id,
                "settings": {"request_id": id} | self._settings,
                "arguments": arguments,
            }
            try:
                answers.append(await ask_in_turn(session, "jobs.spawn", asked))
            except (ValueError, LimitExceeded) as error:
                answers.append(failures.pack_failure(error))
        return answers

    def _end(self, task: asyncio.Task[list[Any]]) -> None:
        self._close()
        error = None if task.cancelled() else task.exception()
        for place, answer in enumerate(self._answers):
            if answer.done() or task.cancelled():
                answer.cancel()
            elif error is not None:
                answer.set_exception(error)
            else:
                answer.set_result(task.result()[place])


_forming: dict[object, _SpawnGroup] = {}


async def spawn(
    plan: CallPlan, args: tuple[Any, ...], kwargs: dict[str, Any], awaitable: bool
) -> Job[Any, Any]:
    info, given_id, settings = plan.info, plan.options.job_id, settings_of(plan)
    body, refs = encode_noting_refs(args, kwargs, plan.codec)
    digest = given_id and fingerprint(args, kwargs)

    async def add(body: Payload, refs: list[str]) -> Any:
        sealed = job_values.seal("arguments", {None: body})
        place = plan.client, info.namespace, info.name, plan.method, asyncio.get_running_loop()
        key = *place, plain.pack(settings), *refs
        group = _forming.get(key) or _SpawnGroup(key, plan, settings, refs)
        return await group.add(given_id or os.urandom(16).hex(), sealed, digest)

    if job_values.is_too_large([body]):
        async with stored_call(body, plan.codec, plan.client, info.namespace) as (small, id):
            row = await add(small, [*refs, id])
    else:
        row = await add(body, refs)
    if isinstance(row, bytes):
        Failed(row, False).reraise()
    if row.pop("other_arguments", False):
        warnings.warn(
            f"the job {given_id} was spawned before with other arguments, and this is that job. "
            "To run these, delete it first, or choose another job_id",
            RuntimeWarning,
            stacklevel=3 if awaitable else 1,  # a blocking caller is in another thread
        )
    return Job(plan.client, info.namespace, row, awaitable, plan.codec == "pickle")
