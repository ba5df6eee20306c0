"""From what services say of their waiting calls to a deadlock, and the call that is to give way. No I/O.

Calls and pools of slots are nodes, and a node is blocked when enough of those that it needs are: one for a
call, and for a pool as many as it has slots. What is not known to wait is taken to end by itself.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.schema.waits import ServiceWaits, Wait, WaitingCall, WorkerWaits


class Node(NamedTuple):
    kind: Literal["call", "threads", "replica", "service"]
    service: str
    name: str = ""


@dataclass(frozen=True)
class Deadlock:
    nodes: frozenset[Node]  # each waits for all the others, and for nothing else that is blocked
    waiters: frozenset[Node]  # those that are calls with nested work
    victim: Node  # the waiter that is to give way
    refused: frozenset[Node]  # its work that has not started
    cycle: tuple[str, ...]  # from the victim back to the victim, as `service.method`


class WaitGraph:
    """If `guessing`, what may be waited for is taken to be, and a deadlock is then only a possible one."""

    def __init__(self, services: Mapping[str, ServiceWaits], *, guessing: bool = False) -> None:
        self._guessing = guessing
        self.serials: dict[str, int] = {}  # by worker
        self._needs: defaultdict[Node, set[Node]] = defaultdict(set)
        self._slots: dict[Node, int] = {}
        self._labels: dict[Node, str] = {}  # of the calls that have nested work
        self._workers: defaultdict[Node, set[str]] = defaultdict(set)  # that told of each call
        self._unstarted: set[Node] = set()
        self._services = services
        for name, service in services.items():
            self._add_service(name, service)
        self.blocked = self._find_blocked()

    def _add_service(self, name: str, service: ServiceWaits) -> None:
        whole = Node("service", name)
        self._slots[whole] = 1 if service.is_gang else len(service.slots)
        self._needs[whole] = {Node("replica", name, replica) for replica in service.slots}
        for replica, slots in (service.draining | service.slots).items():
            self._slots[Node("replica", name, replica)] = slots
        for id, replica in service.queued.items():
            self._queue(Node("call", name, id), Node("replica", name, replica) if replica else whole)
        for id, replicas in service.running.items():
            for replica in replicas:
                self._needs[Node("replica", name, replica)].add(Node("call", name, id))
        for packed in service.reports:
            report = dataclass_codec.load(WorkerWaits, plain.unpack(packed), strict=False)
            self.serials[report.worker] = report.serial
            self._slots[Node("threads", name, report.worker)] = report.threads
            for call in report.calls:
                self._add_call(name, report, call)
            if self._guessing:
                self._add_guesses(name, report)
        if self._guessing and service.draining and not service.slots:
            # The next replica may start only once one of these has ended all its calls.
            self._slots[whole] = len(service.draining)
            self._needs[whole] = {Node("replica", name, replica) for replica in service.draining}
            self._slots |= dict.fromkeys(self._needs[whole], 1)

    def _add_guesses(self, service: str, report: WorkerWaits) -> None:
        guesses, unowned = report.guesses, Wait(report.worker, service)
        self._add_waits(Node("call", service, unowned.id), "", guesses.unowned)
        for call in guesses.calls:
            self._add_call(
                service, report, call if call.thread == "needs" else replace(call, waits=(unowned,))
            )
        if guesses.is_loop_blocked:  # by any one call that waits, and then no other can start
            replica = Node("replica", service, report.replica)
            self._slots[replica] = 1
            for node in self._needs[replica] - self._workers.keys():
                self._queue(node, replica)

    def _add_call(self, service: str, report: WorkerWaits, call: WaitingCall) -> None:
        node, threads = Node("call", service, call.id), Node("threads", service, report.worker)
        self._needs[Node("replica", service, report.replica)].add(node)
        self._workers[node].add(report.worker)
        if call.thread == "has":
            self._needs[threads].add(node)
        elif call.thread == "needs":
            self._queue(node, threads)
        self._add_waits(node, f"{service}.{call.method}" if call.method else service, call.waits)

    def _add_waits(self, node: Node, label: str, waits: Iterable[Wait]) -> None:
        for wait in waits:
            self._labels[node] = label
            work, target = Node("call", wait.service, wait.id), self._services.get(wait.service)
            if wait.kind == "unread":
                self._needs[work].add(node)
                continue
            self._needs[node].add(work)
            if wait.kind == "kept" and target and not (wait.id in target.running or wait.id in target.queued):
                self._queue(work, Node("service", wait.service))

    def _queue(self, call: Node, pool: Node) -> None:
        self._needs[call].add(pool)
        self._unstarted.add(call)

    def _find_blocked(self) -> set[Node]:
        """Take all to be blocked, then free each that needs too few that are."""
        needed_by = _reversed(self._needs)
        spare = {}  # how many of its needs may come free before it does
        for node in self._needs.keys() | needed_by.keys():
            slots = 1 if node.kind == "call" else self._slots.get(node, 0)
            spare[node] = len(self._needs.get(node, ())) - slots if slots else -1
        free = [node for node, count in spare.items() if count < 0]
        for node in free:
            for other in needed_by[node]:
                spare[other] -= 1
                if spare[other] == -1:
                    free.append(other)
        return spare.keys() - free

    def workers_of(self, deadlock: Deadlock) -> set[str]:
        return {worker for node in deadlock.waiters for worker in self._workers[node]}

    def deadlock_behind(self, calls: Iterable[Node]) -> Deadlock | None:
        """One that blocks some of `calls`. Whoever finds it picks the same victim."""
        if (start := min(self.blocked.intersection(calls), default=None)) is None:
            return None
        needs = {node: self._needs[node] & self.blocked for node in self.blocked}
        needed_by = _reversed(needs)
        # Refusing a call that only waits behind a deadlock would not end it.
        while beyond := _reach(start, needs.__getitem__).keys() - _reach(start, needed_by.__getitem__):
            start = min(beyond)
        nodes = frozenset(_reach(start, needs.__getitem__))
        waiters = nodes.intersection(self._labels)
        victim = max((node for node in waiters if needs[node] & self._unstarted), default=None)
        if victim is None:
            return None
        refused = needs[victim] & self._unstarted
        way_back, node, cycle = _reach(min(refused), needs.__getitem__), victim, []
        while node != way_back[node]:
            cycle += [self._labels[node]] if self._labels.get(node) else []
            node = way_back[node]
        return Deadlock(nodes, waiters, victim, frozenset(refused), (*cycle[:1], *reversed(cycle)))


def _reversed(edges: Mapping[Node, set[Node]]) -> defaultdict[Node, set[Node]]:
    backwards = defaultdict(set)
    for node, others in edges.items():
        for other in others:
            backwards[other].add(node)
    return backwards


def _reach(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> dict[Node, Node]:
    """Every node that `start` leads to, each with the one before it on a shortest way."""
    before, frontier = {start: start}, deque([start])
    while frontier:
        for other in neighbours(node := frontier.popleft()):
            if other not in before:
                before[other] = node
                frontier.append(other)
    return before
