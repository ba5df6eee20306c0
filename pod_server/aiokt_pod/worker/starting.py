"""From an imported target to something that takes calls, and what to say when that fails."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiokt.wire import codecs
from aiokt.wire.calls.response import Response
from aiokt.wire.codecs.failures import pack_failure, unpack_failure
from aiokt.wire.errors import Error, StartupError, VersionMismatchError
from aiokt_pod.worker import ray_node, refs
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.methods import TargetMethods, offers_of


@dataclass(frozen=True)
class Started:
    offers: dict[str, TargetMethods]
    check_health: TargetMethods | None = None
    serve_web: Callable[[Response], Awaitable[None]] | None = None
    is_sync: bool = False  # none of what we call in it runs on the loop
    instance: object = None


@contextlib.contextmanager
def step(doing: str, assignment: Assignment, kind: type[Error] = StartupError) -> Iterator[None]:
    """Turn whatever the user's code raises into an error that names it, and carries its traceback."""
    try:
        yield
    except VersionMismatchError:
        raise
    except BaseException as error:
        where = "" if assignment.rank is None else f" on rank {assignment.rank}"
        what = str(error) if type(error) is kind else describe(error)
        failure = kind(f"{doing} failed{where}: {what}")
        described = unpack_failure(pack_failure(error, with_traceback=True))
        failure.remote_traceback = getattr(described, "remote_traceback", None)
        raise failure from None


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # the user's __str__
        return type(error).__name__


async def start(assignment: Assignment, target: Any, stack: contextlib.AsyncExitStack) -> Started:
    """Runs on the loop, so that a constructor may create tasks. `stack` gets what must be undone."""
    kind, name = assignment.target.kind, assignment.target.name
    if ray_node.is_node(assignment) and assignment.rank:
        return Started({})
    if kind == "fn":
        function = TargetMethods(target)
        return Started({"": function}, is_sync=not function.needs_loop)
    if kind != "cls":
        with step(f"Starting {name}", assignment):
            from aiokt_pod.worker.web import hosting

            host: Any = await stack.enter_async_context(hosting(assignment.target, target))
        return Started(
            {"wait": TargetMethods(host.wait)} if kind == "app" else {},
            TargetMethods(host.check_health),
            host.serve,
        )
    with step(f"Constructing {name}", assignment):
        instance = target(**await _init_args(assignment))
    with step(f"Entering {name}", assignment):
        # How to leave is looked up at the end, since `keep_state` may have changed the class by then.
        if isinstance(instance, contextlib.AbstractAsyncContextManager):
            await type(instance).__aenter__(instance)
            stack.push_async_exit(lambda *error: type(instance).__aexit__(instance, *error))
        elif isinstance(instance, contextlib.AbstractContextManager):
            type(instance).__enter__(instance)
            stack.push(lambda *error: type(instance).__exit__(instance, *error))
        offers = offers_of(instance)
        needs_loop = isinstance(instance, contextlib.AbstractAsyncContextManager) or any(
            offer.needs_loop for offer in offers.values()
        )
    return Started(offers, offers.get("check_health"), is_sync=not needs_loop, instance=instance)


async def _init_args(assignment: Assignment) -> dict[str, Any]:
    if assignment.init_args is None:
        return {}
    packed = Path(assignment.init_args).read_bytes()  # noqa: ASYNC240  (nothing else runs yet)
    init_args = dict(codecs.decode(packed, assignment.init_codec))
    return (
        (await refs.with_values((), init_args, assignment))[1] if refs.are_among((), init_args) else init_args
    )
