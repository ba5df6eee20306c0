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

from aiokt._context import NestedWork, RunningCall, current
from aiokt.wire.calls.operations import operate
from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.errors import Error, deadlock_error
from aiokt.wire.schema.waits import Guesses, ServiceWaits, Wait, WaitingCall, WaitSummary, WorkerWaits
from aiokt_pod.worker.call import WorkerCall
from aiokt_pod.worker.calls import Calls
from aiokt_pod.worker.deadlocks.graph import Deadlock, Node, WaitGraph
from aiokt_pod.worker.deadlocks.guesses import Guesser
from aiokt_pod.worker.deadlocks.local import LocalWaits

_EVERY, _EVERY_IN_DOUBT = 1.0, 0.25
_ROUND_TIMEOUT = 10.0
_CERTAIN_AFTER = 0.5
_WARN_AFTER = 5.0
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
        self._guesser = Guesser(calls, self._local)
        self._serials = itertools.count()
        self._has_begun = self._has_reported = False
        self._task: asyncio.Task[None] | None = None
        self._suspected: tuple[Deadlock, dict[str, int], float] | None = None  # with its serials and time
        self._moves: Counter[Node] = Counter()  # by victim
        self._guessed_since: float | None = None
        self._warning = ""
        self._warned: set[WorkerCall] = set()

    def watch(self, call: RunningCall | None, work: NestedWork) -> Callable[[], object] | None:
        """From any thread. None if this wait, or one further up, cannot be seen."""
        options = call.options if isinstance(call, WorkerCall) else {}
        if self._is_elsewhere(work.namespace) or ("via" in options and "wait" not in options):
            return None
        self._local.work[work] = call
        self._begin_soon()
        return lambda: self._local.work.pop(work, None)

    def note_poll(self, namespace: str, wait: Wait, is_queued: bool) -> None:
        """From any thread."""
        if not is_queued:
            self._guesser.polled.pop(wait, None)
        elif not self._is_elsewhere(namespace):
            self._guesser.polled[wait] = time.monotonic()
            self._begin_soon()

    def _is_elsewhere(self, namespace: str) -> bool:
        return namespace != self._namespace or os.getpid() != self._pid

    def _begin_soon(self) -> None:
        if not self._has_begun:
            from aiokt._blocking import background_loop

            self._has_begun = True
            background_loop().call_soon_threadsafe(self._begin, context=contextvars.Context())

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
            guesses = self._guesser.look(time.monotonic())
            ids = {call.id for call in (*waiting, *guesses.calls)}
            suspected, self._suspected = self._suspected, None
            if ids or self._has_reported:
                with contextlib.suppress(Error, TimeoutError):  # the next round may find a gateway
                    async with asyncio.timeout(_ROUND_TIMEOUT):
                        await self._report(waiting, guesses, len(ids))
                        is_in_doubt = await self._search(ids, suspected)
            else:
                is_in_doubt = False
                self._warn_of(None)

    async def _ask(self, operation: str, service: str, **arguments: Any) -> Any:
        from aiokt._client.client import default_client

        session = await default_client()._session(self._namespace, service)
        return await operate(session.caller, operation, {"name": service, **arguments})

    async def _report(self, waiting: list[WaitingCall], guesses: Guesses, count: int) -> None:
        waits = [*(wait for call in waiting for wait in call.waits), *guesses.unowned]
        has_unread = any(wait.kind == "unread" for wait in waits)
        # An unread stream waits for its reader, which closes a circle by itself.
        services = {wait.service for wait in waits} | ({self._service} if has_unread else set())
        lacks_threads = any(call.thread == "needs" for call in (*waiting, *guesses.calls))
        is_full = has_unread or lacks_threads or guesses.is_loop_blocked
        worker, threads = self._local.worker, self._calls.threads
        report = WorkerWaits(self._replica, worker, next(self._serials), threads, tuple(waiting), guesses)
        self._has_reported = count > 0
        await self._ask(
            "waits.report",
            self._service,
            replica=self._replica,
            worker=worker,
            calls=count,
            summary=dataclass_codec.dump(WaitSummary(tuple(services), is_full, self._warning)),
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

    async def _search(self, ids: set[str], suspected: tuple[Deadlock, dict[str, int], float] | None) -> bool:
        """Whether there may be a deadlock."""
        services = {
            name: dataclass_codec.load(ServiceWaits, await self._ask("waits.get", name), strict=False)
            for name in (await self._services_in_doubt() if ids else ())
        }
        graph, now = WaitGraph(services), time.monotonic()
        own = [Node("call", self._service, id) for id in ids]
        found = graph.deadlock_behind(own)
        self._warn_of(None if found else WaitGraph(services, guessing=True).deadlock_behind(own))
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

    def _warn_of(self, guessed: Deadlock | None) -> None:
        """Once it has lasted, tell the caller of each call in it, and the service by the next report."""
        if guessed is None:
            self._guessed_since, self._warning, self._warned = None, "", set()
            return
        self._guessed_since = self._guessed_since or time.monotonic()
        if time.monotonic() - self._guessed_since < _WARN_AFTER:
            return
        self._warning = self._warning or _warning(guessed.cycle)
        for call in self._calls.running().keys() - self._warned:
            if Node("call", self._service, self._local.id_of(call)) in guessed.waiters:
                self._warned.add(call)
                token = current.set(call)  # whose output this is
                sys.stderr.write(f"aiokt: {self._warning}\n")
                current.reset(token)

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
            if not isinstance(call, WorkerCall):
                continue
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


def _warning(cycle: tuple[str, ...]) -> str:
    return (
        f"possible deadlock in {' -> '.join(cycle)}: work that was asked for there cannot start until those "
        "calls end. If they wait for it (through a thread, a batch, a poll of a job or a blocking call in an "
        "async def, or as their replica drains), cancel one. `kt stack` shows where they are"
    )
