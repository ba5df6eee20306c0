"""Looks for deadlocks while this worker's calls wait on nested work, and does its part to end them.

No gateway sees every service, so workers do it. Each tells its own service what its calls wait for, and asks
the services that this leads to for the same. It runs on the client's own loop, which no target can block.
"""

import asyncio
import contextlib
import contextvars
import itertools
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

from aiokt._context import NestedWork, RunningCall
from aiokt.wire.calls.operations import operate
from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.errors import Error, deadlock_error
from aiokt.wire.schema.waits import ServiceWaits, WaitingCall, WaitSummary, WorkerWaits
from aiokt_pod.worker.call import WorkerCall
from aiokt_pod.worker.calls import Calls
from aiokt_pod.worker.deadlocks.graph import Deadlock, Node, WaitGraph
from aiokt_pod.worker.deadlocks.local import LocalWaits

_EVERY, _EVERY_IN_DOUBT = 1.0, 0.25
_ROUND_TIMEOUT = 10.0
_CERTAIN_AFTER = 0.5
_MOST_MOVES = 3
_PINNING = frozenset({"affinity", "lanes", "replica", "session"})


class DeadlockWatcher:
    def __init__(self, calls: Calls, service: str, replica: str) -> None:
        self._calls = calls
        self._loop = asyncio.get_running_loop()
        self._service = service
        self._replica = replica
        self._namespace = os.environ.get("AIOKT_NAMESPACE")
        self._pid = os.getpid()  # a forked child has no watcher
        self._local = LocalWaits(calls)
        self._serials = itertools.count()
        self._has_begun = self._has_reported = False
        self._task: asyncio.Task[None] | None = None
        self._suspected: tuple[Deadlock, dict[str, int], float] | None = None  # with its serials and time
        self._moves: Counter[Node] = Counter()  # by victim

    def watch(self, call: RunningCall, work: NestedWork) -> Callable[[], object] | None:
        """From any thread. None if this wait, or one further up, cannot be seen."""
        assert isinstance(call, WorkerCall)
        is_elsewhere = work.namespace != self._namespace or os.getpid() != self._pid
        if is_elsewhere or ("via" in call.options and "wait" not in call.options):
            return None
        self._local.work[work] = call
        if not self._has_begun:
            from aiokt._blocking import background_loop

            self._has_begun = True
            background_loop().call_soon_threadsafe(self._begin, context=contextvars.Context())
        return lambda: self._local.work.pop(work, None)

    def _begin(self) -> None:
        self._task = self._task or asyncio.create_task(self._run(), name="aiokt deadlocks")

    async def _run(self) -> None:
        try:
            await self._keep_looking()
        except Exception:
            self._namespace = None  # so that gateways refuse what may be a deadlock
            print(f"aiokt stopped looking for deadlocks:\n{traceback.format_exc()}", file=sys.stderr)

    async def _keep_looking(self) -> None:
        is_in_doubt = False
        while True:
            await asyncio.sleep(_EVERY_IN_DOUBT if is_in_doubt else _EVERY)
            waiting = self._local.look(time.monotonic()) if self._local.work else []
            suspected, self._suspected = self._suspected, None
            if waiting or self._has_reported:
                with contextlib.suppress(Error, TimeoutError):  # the next round may find a gateway
                    async with asyncio.timeout(_ROUND_TIMEOUT):
                        await self._report(waiting)
                        is_in_doubt = await self._search(waiting, suspected)
            else:
                is_in_doubt = False

    async def _ask(self, operation: str, service: str, **arguments: Any) -> Any:
        from aiokt._client.client import default_client

        session = await default_client()._session(self._namespace, service)
        return await operate(session.caller, operation, {"name": service, **arguments})

    async def _report(self, waiting: list[WaitingCall]) -> None:
        waits = [wait for call in waiting for wait in call.waits]
        has_unread = any(wait.kind == "unread" for wait in waits)
        # An unread stream waits for its reader, which closes a circle by itself.
        services = {wait.service for wait in waits} | ({self._service} if has_unread else set())
        is_full = has_unread or any(call.thread == "needs" for call in waiting)
        worker, threads = self._local.worker, self._calls.threads
        report = WorkerWaits(self._replica, worker, next(self._serials), threads, tuple(waiting))
        self._has_reported = bool(waiting)
        await self._ask(
            "waits.report",
            self._service,
            replica=self._replica,
            worker=worker,
            calls=len(waiting),
            summary=dataclass_codec.dump(WaitSummary(tuple(services), is_full)),
            report=plain.pack(dataclass_codec.dump(report)),
        )

    async def _services_in_doubt(self) -> list[str]:
        """Those that this one's waits lead to, if they also lead back to it and one of them is full."""
        summaries: dict[str, WaitSummary] = {}
        names = {self._service}
        while unasked := names - summaries.keys():
            for name in unasked:
                answer = await self._ask("waits.summary", name)
                summaries[name] = dataclass_codec.load(WaitSummary, answer, strict=False)
                names.update(summaries[name].services)
        leads_back = any(self._service in summary.services for summary in summaries.values())
        return list(names) if leads_back and any(summary.is_full for summary in summaries.values()) else []

    async def _search(
        self, waiting: list[WaitingCall], suspected: tuple[Deadlock, dict[str, int], float] | None
    ) -> bool:
        """Whether there may be a deadlock."""
        services = {
            name: dataclass_codec.load(ServiceWaits, await self._ask("waits.get", name), strict=False)
            for name in (await self._services_in_doubt() if waiting else ())
        }
        graph, now = WaitGraph(services), time.monotonic()
        found = graph.deadlock_behind(Node("call", self._service, call.id) for call in waiting)
        if found is None:
            self._moves.clear()
            return bool(services)
        # Reports are of different moments, so only one that all of them show again is real.
        if suspected is None or (suspected[0].victim, suspected[0].waiters) != (found.victim, found.waiters):
            self._suspected = found, graph.serials, now
            return True
        self._suspected = _, serials, since = suspected
        is_shown_again = all(graph.serials[each] != serials.get(each) for each in graph.workers_of(found))
        is_certain = is_shown_again and now - since >= _CERTAIN_AFTER
        if is_certain and not await self._finds_room(found, graph, services[self._service]):
            await self._refuse(found, services)
        return True

    async def _finds_room(self, deadlock: Deadlock, graph: WaitGraph, own: ServiceWaits) -> bool:
        """Whether it can end with no refusal: on another worker, or on a replica that is yet to come."""
        full = {node.service for node in deadlock.nodes if node.kind == "service"}
        movable = [call for call in self._own(deadlock.nodes) if _PINNING.isdisjoint(call.options)]
        stuck = sum(node.kind == "threads" and node.service == self._service for node in graph.blocked)
        if movable and stuck >= len(own.slots) * own.processes:
            full.add(self._service)
        elif movable and self._moves[deadlock.victim] < _MOST_MOVES:
            self._moves[deadlock.victim] += 1
            self._turn_back(movable, deadlock, unstarted=True)
            return True
        for service in sorted(full):
            if await self._ask("waits.grow", service):
                return True
        return False

    async def _refuse(self, deadlock: Deadlock, services: dict[str, ServiceWaits]) -> None:
        """Each call is refused where it waits, since only there is it certain not to have started."""
        for work, call in self._local.work.copy().items():
            assert isinstance(call, WorkerCall)
            is_victims = Node("call", self._service, self._local.id_of(call)) == deadlock.victim
            wait, _ = work.look()
            if is_victims and wait and Node("call", wait.service, wait.id) in deadlock.refused:
                work.refuse(deadlock_error(deadlock.cycle))
        self._turn_back(self._own(deadlock.refused), deadlock, unstarted=False)
        for name, service in services.items():
            if ids := [n.name for n in deadlock.refused if n.service == name and n.name in service.queued]:
                await self._ask("waits.refuse", name, ids=ids, cycle=list(deadlock.cycle))

    def _own(self, nodes: frozenset[Node]) -> list[WorkerCall]:
        """Those that are nested calls, and wait for a thread of this worker's."""
        return [
            call
            for call in self._calls.running()
            if Node("call", self._service, call.options.get("wait", "")) in nodes
            and (thread := self._calls.thread_of(call))
            and thread.work
        ]

    def _turn_back(self, calls: list[WorkerCall], deadlock: Deadlock, *, unstarted: bool) -> None:
        self._suspected = None
        self._loop.call_soon_threadsafe(self._calls.hurry_nested)
        self._loop.call_soon_threadsafe(self._calls.refuse, calls, deadlock_error(deadlock.cycle), unstarted)
