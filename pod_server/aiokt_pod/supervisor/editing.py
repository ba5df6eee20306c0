"""New code for the active workers themselves: staged in each of them, and then committed."""

import asyncio
from dataclasses import dataclass

from aiokt.wire.calls.operations import operate
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.loading import Load
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.schema.status import Interface
from aiokt_pod.supervisor.environment import WorkerEnvironment
from aiokt_pod.supervisor.worker_group import WorkerGroup
from aiokt_pod.worker.assignment import differing_variables


@dataclass(frozen=True)
class StagedEdit:
    group: WorkerGroup
    load: Load
    environment: WorkerEnvironment
    interfaces: list[Interface]


def obstacle(group: WorkerGroup, load: Load) -> str | None:
    """Why these workers cannot run `load`, as far as its settings tell."""
    old, new = group.load.spec, load.spec
    if new.code.target.pickled:
        return "the class is sent as a pickle; define it at the top level of a module or script"
    if new.code.manifest is None:
        return "the class is not in a project whose files are sent"
    if new.distribution and new.distribution.kind == "ray":
        return "Ray's own processes would go on with the old code"
    compared = {
        "the target": (old.code.target, new.code.target),
        "init_args": (old.code.init_args, new.code.init_args),
        "a mount": (_mounted(old), _mounted(new)),
        "distribute": (old.distribution, new.distribution),
        "num_proc": (old.serving.num_proc, new.serving.num_proc),
        "concurrency": (group.load.threads, load.threads),
        "cancel_grace": (old.serving.cancel_grace, new.serving.cancel_grace),
        "allowed_serialization": (old.allowed_serialization, new.allowed_serialization),
    }
    if changed := [name for name, (before, after) in compared.items() if before != after]:
        return f"{' and '.join(changed)} changed"
    return None if all(each.worker for each in group.supervisors) else "a worker is not running"


def _mounted(spec: ServiceSpec) -> set[tuple[str, str, bool]]:
    return {(mount.path, mount.version, mount.is_file) for mount in spec.mounts}


async def stage(
    group: WorkerGroup, load: Load, environment: WorkerEnvironment, changed_files: list[str]
) -> StagedEdit | str:
    """Or gives why it takes new workers. Raises StartupError if the code is broken."""
    old, new = group.environment, environment
    if (old.python, old.assignments[0].library_path) != (new.python, new.assignments[0].library_path):
        return "the interpreter or its sys.path changed"
    if names := differing_variables(old.env, new.env):
        return f"the environment variable {names[0]} changed"
    workers = [each.worker for each in group.supervisors if each.worker]
    if len(workers) < len(new.assignments):
        return "a worker is not running"
    requests = [
        operate(
            worker, "edit.stage", {"assignment": dataclass_codec.dump(own), "changed_files": changed_files}
        )
        for worker, own in zip(workers, new.assignments, strict=True)
    ]
    answers = await asyncio.gather(*requests, return_exceptions=True)
    interfaces = []
    for answer in sorted(answers, key=lambda each: not isinstance(each, BaseException)):
        if isinstance(answer, BaseException):
            raise answer
        if "unfit" in answer:
            return str(answer["unfit"])
        interfaces.append(dataclass_codec.load(Interface, answer))
    return StagedEdit(group, load, environment, interfaces)


def discard(group: WorkerGroup) -> None:
    for worker in filter(None, (each.worker for each in group.supervisors)):
        worker.note("edit.discard", None)
