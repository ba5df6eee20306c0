"""Making a schedule, whose runs are jobs."""

import base64
from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import Any, get_args

from aiokt._client.calls.plan import CallPlan
from aiokt._client.calls.spawn import settings_of
from aiokt._client.console.output import notice
from aiokt._client.data.arguments import encode_noting_refs
from aiokt.wire.calls import job_values
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.codecs.parts import size_of
from aiokt.wire.schema.rules import check_name, require
from aiokt.wire.schema.schedules import Overlap, Schedule, ScheduleSpec, check_size


def schedule_spec(
    cron: str,
    *,
    name: str,
    timezone: str | tzinfo = "UTC",
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    overlap: Overlap = "skip",
    method: str,
    settings: dict[str, Any],
) -> ScheduleSpec:
    """Checks all but the times, which takes libraries that a pod lacks."""
    check_name(name, "a schedule's name")
    zone = str(timezone) if isinstance(timezone, tzinfo) else timezone
    require(isinstance(cron, str), f"cron must be text such as '0 3 * * *', not {cron!r:.80}")
    require(isinstance(zone, str), f"timezone must be a name such as 'Europe/Paris', not {timezone!r:.80}")
    require(overlap in get_args(Overlap), f"overlap must be 'skip' or 'allow', not {overlap!r:.80}")
    require(isinstance(args, list | tuple), f"args must be a list or a tuple, not {args!r:.80}")
    kwargs = {} if kwargs is None else kwargs
    is_by_name = isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)
    require(is_by_name, f"kwargs must map names to values, not {kwargs!r:.80}")
    call, refs = encode_noting_refs(args, dict(kwargs), settings.get("options", {}).get("codec", "msgpack"))
    check_size(size_of(call))
    arguments = base64.b64encode(job_values.seal("arguments", {None: call})).decode()
    return ScheduleSpec(name, cron, arguments, zone, overlap, method, settings, refs=tuple(refs))


async def schedule(plan: CallPlan, cron: str, **given: Any) -> Schedule:
    spec = schedule_spec(cron, method=plan.method, settings=settings_of(plan), **given)
    arguments = {"name": plan.info.name, "schedule": dataclass_codec.dump(spec)}
    made = Schedule.of(await plan.client._operate("schedules.put", arguments, plan.info.namespace))
    notice(f"scheduled {made}")
    return made
