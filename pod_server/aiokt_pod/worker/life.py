"""A worker's life: wait for an assignment, load it, take calls, stop."""

import asyncio
import contextlib
import contextvars
import gc
import os
import socket
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, Any

from aiokt._context import place
from aiokt._serving import multiplexing
from aiokt.wire import codecs
from aiokt.wire.calls.operations import PEER
from aiokt.wire.calls.response import Response
from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error, ServiceHealthError
from aiokt.wire.protocol.channel import Channel
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import Frame
from aiokt.wire.schema import reported_load
from aiokt.wire.schema.status import Interface
from aiokt.wire.transport.link import Link, link_over
from aiokt_pod.coalescing import Coalescer
from aiokt_pod.loops import new_loop
from aiokt_pod.worker import breakpoints, cuda_errors, lifeline, ray_node
from aiokt_pod.worker.assignment import Assignment, Preload
from aiokt_pod.worker.background import essential
from aiokt_pod.worker.calls import Calls
from aiokt_pod.worker.capture import capture_output
from aiokt_pod.worker.deadlocks.watcher import DeadlockWatcher
from aiokt_pod.worker.editing import project
from aiokt_pod.worker.event_loops import OfferedLoop
from aiokt_pod.worker.health import Health
from aiokt_pod.worker.import_times import ImportTimes
from aiokt_pod.worker.importing import import_target, move_in
from aiokt_pod.worker.log_defaults import count_as_own, show_unconfigured_logging
from aiokt_pod.worker.main_thread import MainThread
from aiokt_pod.worker.methods import TargetMethods, interface_of
from aiokt_pod.worker.preloading import Preloaded, Unfit
from aiokt_pod.worker.stacks import serve_stacks
from aiokt_pod.worker.starting import start, step

if TYPE_CHECKING:
    from aiokt_pod.worker.editing.editor import Editor
    from aiokt_pod.worker.pool.host import PoolHost

_EXIT_TIMEOUT = 2.0
_LOAD_INTERVAL = 0.1
_EDITS = ("edit.stage", "edit.commit")


def live(
    own_path: list[str], link: int, lifeline_end: int, debug_socket: int, stack_socket: int | None = None
) -> None:
    """A local pod server that has outlived an upgrade starts this too, and gives it no stack socket."""
    lifeline.hold(lifeline_end)
    capture_output()
    show_unconfigured_logging()
    breakpoints.install(debug_socket)
    loop = new_loop()
    offered = OfferedLoop()
    worker = Worker(loop)
    if stack_socket is not None:
        serve_stacks(stack_socket, lambda: loop)
    _warm_up(worker)
    loop.run_until_complete(worker.connect(link))
    assignment, answer, preloaded = _await_assignment(worker, loop, own_path)
    times = ImportTimes(assignment)
    try:
        # With no loop running, so that a module may call asyncio.run as it could in any program.
        with times:
            target = _prepare(assignment, own_path, preloaded)
        if standard := offered.if_needed():
            worker.move_to(loop := standard)
        asyncio.set_event_loop(loop)
        main_thread = MainThread(loop)
        main_thread.run(worker.serve(assignment, target, answer, main_thread, times))
    except Unfit as error:
        answer.finish(plain.pack({"unfit": str(error)}))
        loop.run_until_complete(worker.stop.wait())
    except Error as error:
        answer.fail(pack_failure(error, pod_name=assignment.replica))
        loop.run_until_complete(worker.stop.wait())
    except BaseException:  # SystemExit from a task of the user's, say
        traceback.print_exc()
        os._exit(1)
    # Run atexit handlers, but let no thread or child of the user's keep the process.
    timer = threading.Timer(_EXIT_TIMEOUT, os._exit, [0])
    timer.daemon = True
    timer.start()


def _await_assignment(
    worker: "Worker", loop: asyncio.AbstractEventLoop, own_path: list[str]
) -> tuple[Assignment, Response, Preloaded | None]:
    preloaded = None
    while True:
        name, arguments, answer = loop.run_until_complete(worker.next_operation())
        if name != "preload":
            return dataclass_codec.load(Assignment, arguments), answer, preloaded
        preloaded = Preloaded(dataclass_codec.load(Preload, arguments), own_path)
        gc.freeze()  # so that no collection during the load goes through the libraries
        answer.finish(plain.pack({"unfit": preloaded.failure} if preloaded.failure else {}))


def _prepare(assignment: Assignment, own_path: list[str], preloaded: Preloaded | None) -> Any:
    if preloaded is None:
        return _import(assignment, own_path, None)
    preloaded.check(assignment)
    with preloaded.guarding_environment(assignment):
        try:
            return _import(assignment, own_path, preloaded)
        finally:  # it may have put a directory of its own first, such as one of vendored libraries
            preloaded.check_for_namesakes(entry for entry in sys.path if isinstance(entry, str))


def _import(assignment: Assignment, own_path: list[str], preloaded: Preloaded | None) -> Any:
    importing = f"Importing {assignment.target.script or assignment.target.module or 'the target'}"
    with step(importing, assignment):
        move_in(assignment, own_path)
        if preloaded is not None:  # as the libraries left them
            os.environ.update(preloaded.env)
            sys.path += preloaded.path
        if assignment.target.kind == "cls" and assignment.checkout:
            project.watch(assignment.checkout)
        count_as_own(assignment.target.module or "")
        if not ray_node.is_node(assignment):
            return import_target(assignment)
    with step("Starting Ray", assignment):
        ray_node.join(assignment)
    with step(importing, assignment):
        return ray_node.import_on_head(assignment)


def _warm_up(worker: "Worker") -> None:
    """Do ahead what would slow a load or a first call, or could find a user's module in place of ours."""
    for codec in "msgpack", "json":
        codecs.decode(codecs.encode(None, codec), codec)
    dataclass_codec.load(Interface, {"methods": {"": {}}})
    multiplexing.on_models = worker.report_models
    cuda_errors.on_lasting = worker.report_unusable
    gc.freeze()
    gc.enable()


class Worker:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._callee = Callee(self._take_call, trusting=True)
        self._callee.on_note = self._take_note
        self._channel = Channel(self._callee, loop.call_soon)
        self._operations: asyncio.Queue[tuple[str, Response]] = asyncio.Queue(2)  # "preload", "load"
        self._link: Link
        self._descriptor: int
        self._calls: Calls | None = None
        self._pool: PoolHost | None = None
        self._health: Health | None = None
        self._editable: tuple[object, Assignment, float]
        self._editor: Editor | None = None
        self._edit: asyncio.Task[None] | None = None
        self.stop = asyncio.Event()

    async def connect(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        await self._open_link()

    async def next_operation(self) -> tuple[str, Any, Response]:
        name, answer = await self._operations.get()
        return name, plain.unpack(await answer.arguments()), answer

    async def _open_link(self) -> None:
        self._channel.carrier = self._link = await link_over(socket.socket(fileno=self._descriptor))
        self._link.deliver_to(self._channel.receive)

    def move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        """Go on with the same socket on another loop. Neither runs, and no message is on its way."""
        self._channel.flush()
        self._descriptor = os.dup(self._descriptor)
        self._link.abort()
        self._loop.run_until_complete(self._link.closed)
        self._loop.close()
        self._loop, self._channel.call_soon = loop, loop.call_soon
        loop.run_until_complete(self._open_link())

    async def serve(
        self, assignment: Assignment, target: Any, answer: Response, main: MainThread, times: ImportTimes
    ) -> None:
        if assignment.target.kind == "pool":
            return await self._serve_pool(assignment, answer)
        stack, began_at = contextlib.AsyncExitStack(), time.time()
        try:
            if assignment.target.kind == "cls":
                project.note(*project.loaded().values())
            started = await start(assignment, target, stack)
            place.variables = contextvars.copy_context()
            one_thread = assignment.threads == 1 and started.is_sync
            threads = await stack.enter_async_context(main.lent()) if one_thread else None
            if started.check_health is not None:
                health = self._health = Health(started.check_health)
                with step("The first health check", assignment, ServiceHealthError):
                    await health.check_first(threads)
                watching = health.watch(lambda cause: self._callee.note("health", cause))
                stack.enter_context(essential("The health checks", watching))
            self._calls = Calls(assignment, started.offers, started.serve_web, threads, place.variables.copy)
            watcher = DeadlockWatcher(self._calls, assignment.service, assignment.replica)
            place.watch, place.note_poll = watcher.watch, watcher.note_poll
            self._editable = started.instance, assignment, began_at
            place.on_load = Coalescer(self._report_load, _LOAD_INTERVAL).request
            self._report_load()  # that of its import or its constructor
            if advice := times.advice():
                self._callee.note("advice", advice)
            answer.finish(plain.pack(dataclass_codec.dump(interface_of(started.offers, target))))
            await self.stop.wait()
            await self._calls.wait_for_cancelled()
        finally:
            try:
                await stack.aclose()
            except Exception:  # no caller is left to hear of it
                traceback.print_exc()
            self._channel.flush()

    async def _serve_pool(self, assignment: Assignment, answer: Response) -> None:
        from aiokt_pod.worker.pool.host import hosting

        async with hosting(assignment) as self._pool:
            answer.finish(plain.pack(dataclass_codec.dump(Interface())))
            await self.stop.wait()
        self._channel.flush()

    def report_models(self, models: tuple[str, ...]) -> None:
        self._loop.call_soon_threadsafe(self._callee.note, "models", list(models))

    def report_unusable(self, why: str) -> None:
        """After the failure that showed it, which its caller should get."""
        self._loop.call_soon(self._callee.note, cuda_errors.UNUSABLE, why)

    def _report_load(self) -> None:
        if place.load is not None:
            self._callee.note(reported_load.TOPIC, place.load)

    def _take_call(self, callee: Callee, frame: Frame) -> None:
        if self._calls is not None:
            if frame[2] == PEER and frame[3] in _EDITS:  # a replay too has no service
                self._edit = self._loop.create_task(self._take_edit(frame[3], Response(callee, frame)))
            else:
                self._calls.start(callee, frame)
        elif self._pool is not None:
            self._pool.start(callee, frame)
        else:
            self._operations.put_nowait((frame[3], Response(callee, frame)))

    async def _take_edit(self, name: str, answer: Response) -> None:
        from aiokt_pod.worker.editing.editor import Editor

        self._editor = self._editor or Editor(*self._editable, self._offer)
        try:
            answer.finish(plain.pack(self._editor.perform(name, plain.unpack(await answer.arguments()))))
        except Error as error:
            answer.fail(pack_failure(error, pod_name=place.replica))

    def _offer(self, offers: dict[str, TargetMethods]) -> None:
        assert self._calls is not None
        self._calls.offers = offers
        if self._health is not None:
            self._health.check = offers["check_health"]

    def _take_note(self, topic: str, data: Any) -> None:
        if topic == "ping":
            self._callee.note("pong", None)
        elif topic == "draining":
            place.draining = data
            if self._pool is not None:
                self._pool.set_draining(data)
        elif topic == "hand_back":
            if self._calls is not None:
                self._calls.hand_back(set(data))
            self._callee.note("handed_back", None)
        elif topic == "edit.discard" and self._editor is not None:
            self._editor.discard()
        elif topic == "stop":
            self._callee.note("stopping", None)
            self._channel.flush()
            self.stop.set()
