"""The schedules that a services file declares, and making a service's match them."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aiokt._client.calls.schedule import schedule_spec
from aiokt._client.calls.spawn import job_settings
from aiokt._client.client import AsyncClient
from aiokt._client.options import CallOptions
from aiokt._declared.difference import Change
from aiokt._declared.document import Reference, YamlEntry, suggestion
from aiokt._declared.sections import checked
from aiokt._declared.service import Packaged, occurrences
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import VersionMismatchError
from aiokt.wire.schema.rules import require
from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt.wire.schema.timetable import Timetable
from aiokt.wire.signatures import signature_of

_TEXTS = "cron", "timezone", "overlap", "method"
_CALL_OPTIONS = "retries", "backoff", "timeout", "run_timeout", "priority"


def declared_schedules(section: YamlEntry | None, target: Any, codec: str) -> tuple[ScheduleSpec, ...]:
    entries = section.mapping() if section else {}
    return tuple(checked(entry, _spec, name, entry, target, codec) for name, entry in entries.items())


def _spec(name: str, entry: YamlEntry, target: Any, codec: str) -> ScheduleSpec:
    keys = entry.options((*_TEXTS, "args", "kwargs", *_CALL_OPTIONS))
    given: dict[str, Any] = {
        key: each.text() if key in _TEXTS else each.value() for key, each in keys.items()
    }
    declared = json.dumps(dict(sorted(given.items())), default=repr, ensure_ascii=False)
    require("cron" in given, "needs a cron expression, as in 'cron: \"0 3 * * *\"'")
    require(not occurrences(given, Reference), "a handle on a service can only be in init_args")
    options = CallOptions().updated({key: given.pop(key) for key in _CALL_OPTIONS if key in given})
    wire = {"codec": codec != "msgpack" and codec, "priority": options.priority}
    settings = job_settings(options, {key: value for key, value in wire.items() if value})
    spec = schedule_spec(method=given.pop("method", ""), **given, name=name, settings=settings)
    Timetable(spec.cron, spec.timezone)
    _check_call(target, spec.method, given.get("args", ()), given.get("kwargs", {}))
    return replace(spec, declared=declared if codec == "msgpack" else f"{declared} in {codec}")


def _check_call(target: Any, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if inspect.isclass(target):
        public = [name for name, _ in inspect.getmembers(target, callable) if not name.startswith("_")]
        require(method, f"needs a method, one of: {', '.join(public)}")
        require(method in public, f"{target.__name__} has no method {method!r}{suggestion(method, public)}")
        takes_self = inspect.isfunction(inspect.getattr_static(target, method))
        target, args = getattr(target, method), [*[None] * takes_self, *args]
    else:
        require(not method, "method goes only with cls")
    streams = inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target)
    require(not streams, "a generator cannot be a job")
    try:
        signature = signature_of(target)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"its args and kwargs do not fit: {error}") from None


async def schedule_changes(client: AsyncClient, service: Packaged) -> list[Change]:
    """Those that were made in another way are left alone, unless the file has their name."""
    if service.schedules is None:
        return []
    wanted = {spec.name: spec.declared for spec in service.schedules}
    try:
        rows = await client._schedule_rows(service.namespace)
    except VersionMismatchError:
        if wanted:
            raise
        return []
    found = {row["name"]: row["declared"] for row in rows if row["service"] == service.name}
    names = (name for name in wanted | found if wanted.get(name) != found.get(name))
    return [Change(f"schedules.{name}", found.get(name), wanted.get(name)) for name in names]


async def apply_schedules(client: AsyncClient, service: Packaged) -> None:
    wanted = {spec.name: spec for spec in service.schedules or ()}
    for change in await schedule_changes(client, service):
        if (name := change.key.removeprefix("schedules.")) in wanted:
            operation, schedule = "schedules.put", dataclass_codec.dump(wanted[name])
        else:
            operation, schedule = "schedules.delete", name
        await client._operate(operation, {"name": service.name, "schedule": schedule}, service.namespace)
