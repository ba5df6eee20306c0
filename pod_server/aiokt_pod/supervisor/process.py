"""One worker process as the server sees it, from its start to the error that its calls end with."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

import aiokt
from aiokt.wire.calls.fanout import Branch
from aiokt.wire.calls.operations import operate
from aiokt.wire.calls.suspicion import shared
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.codecs.parts import Buffer
from aiokt.wire.errors import Error, PodTerminatedError, StartupError, WorkerCrashed
from aiokt.wire.protocol.channel import Carrier, Channel
from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.protocol.frames import CALL, CANCEL, ENDINGS, ERROR, Frame
from aiokt.wire.transport.link import link_over
from aiokt_pod import cgroup
from aiokt_pod.children import Child, describe_exit
from aiokt_pod.logs.output import Output, awaited_call
from aiokt_pod.logs.publisher import LogPublisher
from aiokt_pod.supervisor.consoles import Consoles
from aiokt_pod.supervisor.stacks import StackReader
from aiokt_pod.worker.assignment import Preload

_HERE = Path(__file__).parents[1]
_BOOT = (_HERE / "worker" / "boot.py", Path(aiokt.__file__).parent, _HERE, Path(msgpack.__file__).parent)
_REFUSALS_KEPT = 64
_EXIT_TIMEOUT = 3.0  # between the end of a process and the end of its link, whichever is first

# What the loader, the C library or Python reads before our code runs. Any other can be set later.
_READ_AT_START = ("PYTHON", "__PYVENV", "LD_", "DYLD_", "MALLOC", "GLIBC_", "LC_", "LANG", "HOME", "COVERAGE")


@dataclass(frozen=True)
class Interpreter:
    python: str
    env: dict[str, str]
    preload: Preload | None = None

    def starts_like(self, other: "Interpreter") -> bool:
        names = (name for name in self.env | other.env if name.startswith(_READ_AT_START))
        return self.python == other.python and all(self.env.get(n) == other.env.get(n) for n in names)


class _WorkerChannel(Channel):
    endpoint: "WorkerProcess"
    consoles: Consoles

    def send(self, frame: Frame) -> None:
        if frame[0] == CALL:
            Channel.send(self, frame)
        elif not (self.consoles.open and self.consoles.intercept(frame)):
            Channel.send(self, frame)
            if frame[0] == CANCEL:
                self.endpoint.on_cancel()


class _Withheld:
    """Stands in for a link, and keeps what is written."""

    def __init__(self, link: Carrier, last_sent: int) -> None:
        self.link = link
        self.last_sent = last_sent
        self.messages: list[tuple[bytes, Buffer]] = []

    def write(self, message: bytes, tail: Buffer = b"", /) -> None:
        self.messages.append((message, tail))


class WorkerProcess(Caller):
    """Calls may be sent at once: they wait in the channel until the process is there."""

    def __init__(
        self, interpreter: Interpreter, logs: LogPublisher, pod_name: str, tasks: asyncio.TaskGroup
    ) -> None:
        super().__init__()
        self.interpreter = interpreter
        self.preloading: asyncio.Task[None] | None = None  # if it was told to import libraries ahead
        self.life = secrets.token_hex(8)
        self.connected = True
        self.stopping = False
        self.heard = False  # set by any message; cleared by whoever watches for silence
        self.returned: list[Branch] | None = None  # takes the lanes that it hands back, while it is asked to
        self.on_heard: Callable[[], None] = ignore  # `heard` was set
        self.on_call_end: Callable[[], None] | None = None
        self.on_cancel: Callable[[], None] = ignore
        self.on_lost: Callable[[], None] = ignore  # it can take no more calls
        self.on_end: Callable[[Error], None] = ignore  # its calls are about to fail with this
        self.age_of: Callable[[int], float] = lambda _: 0.0  # a call's, by its number
        self._pod_name = pod_name
        self._verdict: Error | None = None
        self._oom_kills = cgroup.oom_kills()
        self._channel = _WorkerChannel(self, asyncio.get_running_loop().call_soon)
        self._child, ours, pipe, self._lifeline, debug_socket, stack_socket = _spawn(interpreter)
        self.pid = self._child.pid
        self.stacks = StackReader(stack_socket, self.pid)
        self.output = Output(pipe, self, logs, pod_name)
        self._channel.consoles = Consoles(debug_socket, self, self.output.drain)
        self.ended = tasks.create_task(self._attend(ours))

    @property
    def title(self) -> str:
        rank = self.output.rank
        return f"The worker{'' if rank is None else f' of rank {rank}'} in {self._pod_name}"

    @property
    def was_killed(self) -> bool:
        return self._verdict is not None

    def kill(self, verdict: Error | None = None) -> None:
        """End it and all that it started. Its calls fail with `verdict`."""
        if self.connected:
            self._verdict = verdict or WorkerCrashed(f"{self.title} was stopped")
            self._child.kill_group()
            self._lose()

    def abandon_calls(self, error: Error, *, spare_jobs: bool = False) -> None:
        """Fail its calls now, and tell it to cancel them."""
        failure = pack_failure(error)
        for call, handler in list(self.calls.items()):
            if spare_jobs and (frame := awaited_call(handler)) and "job" in frame[5]:
                continue
            self.send([CANCEL, call])
            self.deliver([ERROR, call, False, failure])

    def withhold_until_heard(self) -> None:
        """If it never answers, as when C code holds the GIL, later calls have provably not started."""
        link = self._channel.carrier
        if link is not None and not isinstance(link, _Withheld):
            self.heard = False
            self.note("ping", None)
            self._channel.flush()
            self._channel.carrier = _Withheld(link, self._last_call)

    def is_withheld(self, call: int) -> bool:
        return isinstance(carrier := self._channel.carrier, _Withheld) and call > carrier.last_sent

    async def wait(self) -> None:
        await asyncio.shield(self.ended)

    def deliver(self, frame: Frame) -> None:
        if self.output.unfinished and frame[0] in ENDINGS:
            self.output.finish(frame[1])
        Caller.deliver(self, frame)
        if self.on_call_end is not None and frame[0] in ENDINGS:
            self.on_call_end()

    def _receive(self, message: Buffer) -> None:
        if not self.heard:
            self.heard = True
            if isinstance(withheld := self._channel.carrier, _Withheld):
                self._channel.carrier = withheld.link
                for each in withheld.messages:
                    withheld.link.write(*each)
            self.on_heard()
        self.output.drain()  # so that what a call wrote goes ahead of its result
        self._channel.receive(message)

    def _lose(self) -> None:
        if self.connected:
            self.connected = False
            self.on_lost()

    async def _attend(self, end: socket.socket) -> None:
        exited = self._child.exited
        link = await link_over(end)
        self._channel.attach(link)
        link.deliver_to(self._receive)
        endings: list[asyncio.Future[Any]] = [exited, link.closed]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        self._lose()
        if not (await asyncio.wait([exited], timeout=_EXIT_TIMEOUT))[0]:
            self._verdict = self._verdict or WorkerCrashed(f"{self.title} closed its link to the pod server")
        self._child.kill_group()
        code = await exited
        await asyncio.wait([link.closed], timeout=_EXIT_TIMEOUT)  # its last results may be unread
        link.abort()
        os.close(self._lifeline)
        self._channel.consoles.close()
        self.stacks.close()
        self.output.close()
        error = self._verdict or self._explain(code)
        error.pod_name = self._pod_name
        self.on_end(error)
        if self._verdict is None and (count := len(self.calls)) > 1:
            for call in list(self.calls):
                self.deliver([ERROR, call, False, pack_failure(shared(error, count, self.age_of(call)))])
        self._channel.close(error)

    def _explain(self, code: int) -> Error:
        if code == -signal.SIGKILL and cgroup.oom_kills() > self._oom_kills:
            error = PodTerminatedError(self._pod_name, "OOMKilled")
            error.args = (f"{self.title} ran out of memory (OOMKilled). Raise Compute(memory=...)",)
            return error
        return WorkerCrashed(f"{self.title} {describe_exit(code)}")


def _spawn(interpreter: Interpreter) -> tuple[Child, socket.socket, int, int, socket.socket, socket.socket]:
    """The child, and our ends of its link, output, lifeline (closing it kills), debug and stack sockets."""
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
        link, their_link = socket.socketpair()
        output, their_output = os.pipe()
        their_lifeline, lifeline = os.pipe()
        debug_socket, their_debug_socket = socket.socketpair(type=socket.SOCK_DGRAM)
        stack_socket, their_stack_socket = socket.socketpair()
        passed = their_link.detach(), their_lifeline, their_debug_socket.detach(), their_stack_socket.detach()
        for descriptor in *passed, their_output:
            theirs.callback(os.close, descriptor)
        for end in link, debug_socket, stack_socket:
            ours.enter_context(end)
        for descriptor in output, lifeline:
            ours.callback(os.close, descriptor)
        command = [interpreter.python, *map(str, (*_BOOT, *passed))]
        streams = {"stdout": their_output, "stderr": their_output}
        child = Child(command, env=interpreter.env, cwd="/", pass_fds=passed, **streams)
        ours.pop_all()
    return child, link, output, lifeline, debug_socket, stack_socket


class WorkerSpawner:
    """Starts worker processes, and keeps some started ahead so that the next load need not wait for them."""

    def __init__(self, logs: LogPublisher, pod_name: str, tasks: asyncio.TaskGroup) -> None:
        self._logs = logs
        self._pod_name = pod_name
        self._tasks = tasks
        self._spares: list[WorkerProcess] = []
        self._refused: list[Preload] = []
        self.trouble: str | None = None  # why a preload was of no use, until a deployer has been told
        self.processes: set[WorkerProcess] = set()

    def take(self, interpreter: Interpreter) -> WorkerProcess:
        return self._take_spare(interpreter) or self.start(interpreter)

    def _take_spare(self, wanted: Interpreter) -> WorkerProcess | None:
        for spare in self._spares:
            has = spare.interpreter.preload if spare.preloading else None
            fits = has is None or (wanted.preload is not None and has.serves(wanted.preload))
            if fits and spare.connected and spare.interpreter.starts_like(wanted):
                self._spares.remove(spare)
                return spare
        return None

    def start(self, interpreter: Interpreter) -> WorkerProcess:
        try:
            process = WorkerProcess(interpreter, self._logs, self._pod_name, self._tasks)
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot start a worker with {interpreter.python}: {error}") from None
        self.processes.add(process)
        process.ended.add_done_callback(lambda _: self.processes.discard(process))
        return process

    def keep_spare(self, *interpreters: Interpreter) -> None:
        """One for each that preloads, since a library may read its rank. Otherwise one in all."""
        kept = []
        with contextlib.suppress(StartupError):  # the load that needs it will say why
            for interpreter in interpreters if interpreters[0].preload else interpreters[:1]:
                kept.append(spare := self.take(interpreter))
                preload = interpreter.preload
                if preload and not spare.preloading and not any(map(preload.serves, self._refused)):
                    spare.interpreter = interpreter
                    spare.preloading = self._tasks.create_task(self._preload(spare, preload))
        self.drop_spare()
        self._spares = kept

    async def _preload(self, spare: WorkerProcess, preload: Preload) -> None:
        try:
            why = (await operate(spare, "preload", dataclass_codec.dump(preload))).get("unfit")
        except Error as error:
            why = None if spare.was_killed else str(error)
        if why:
            self.refuse(spare, why, lasting=True)

    def refuse(self, spare: WorkerProcess, why: str, *, lasting: bool) -> None:
        """If `lasting`, that list is not tried again in that environment."""
        spare.kill()
        self.trouble = f"preload was not used: {why}"
        self._logs.say(self.trouble)
        if lasting and spare.interpreter.preload:
            self._refused = [*self._refused[-_REFUSALS_KEPT:], spare.interpreter.preload]

    def drop_spare(self) -> None:
        while self._spares:
            self._spares.pop().kill()

    async def aclose(self) -> None:
        for process in list(self.processes):
            process.kill()
        await asyncio.gather(*(process.wait() for process in self.processes))
