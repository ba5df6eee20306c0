"""One local pod: a pod server process that is started again until the pod is deleted."""

import asyncio
import contextlib
import logging
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import PodContainerError, PodTerminatedError
from aiokt.wire.host import servers
from aiokt.wire.host.home import POD_RECORD, STOP_GRACE, write_document
from aiokt.wire.host.processes import Process
from aiokt.wire.storage.removal import remove_tree
from aiokt.wire.version import VERSION
from aiokt_gateway.backends.base import ReplicaInfo
from aiokt_gateway.backends.local.ports import PortBlock
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.tasks import task_group

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_ORPHAN_TIMEOUT = 600
_STEADY = 30.0  # a server that ran this long had booted, and starts with a clean slate
_STRIKES = 3
_LONGEST_BACKOFF = 30.0
_ENDED_FROM_OUTSIDE = (None, 0, -signal.SIGKILL, -signal.SIGTERM)


@dataclass(frozen=True)
class PodRecord:
    """All that the next gateway needs to adopt the pod, or to start it again."""

    namespace: str
    service: str
    group: str
    name: str
    credential: str = field(repr=False)
    ordinal: int | None = None
    address: str = LOOPBACK
    port: int = 0
    gpus: list[int] = field(default_factory=list)
    gpu_type: str | None = None
    pid: int = 0
    birth: str | None = None
    incarnation: str = ""
    version: str = VERSION
    restarts: int = 0


class LocalPod:
    def __init__(
        self, record: PodRecord, directory: Path, env: dict[str, str], report: Callable[[ReplicaInfo], None]
    ) -> None:
        self.record = record
        self.directory = directory
        self._env = env
        self._report = report
        self._deleted = asyncio.Event()
        self._child: subprocess.Popen[bytes] | None = None  # None for a server that was adopted
        self._ports: PortBlock | None = None
        self._running = False
        self._ended: PodTerminatedError | None = None
        self._failure: Exception | None = None

    @property
    def terminating(self) -> bool:
        return self._deleted.is_set()

    @property
    def info(self) -> ReplicaInfo:
        record = self.record
        return ReplicaInfo(
            service=ServiceKey(record.namespace, record.service),
            group=record.group,
            name=record.name,
            incarnation=record.incarnation,
            address=record.address if self._running else None,
            port=record.port,
            ordinal=record.ordinal,
            gpu_type=record.gpu_type,
            gpus=len(record.gpus),
            restarts=record.restarts,
            terminating=self.terminating,
            failure=self._failure,
            ended=self._ended,
        )

    @property
    def _process(self) -> Process:
        return Process(self.record.pid, self.record.birth)

    def adopt(self) -> None:
        """Take over the server that an earlier gateway left, if it lives, whatever its release. Blocks."""
        self._running = self._process.alive()
        if not self._running:
            self._ended = PodTerminatedError(self.record.name, "Stopped while no gateway was running")

    def reserve_ports(self, count: int) -> range:
        """For the gang that this pod leads. They are kept until its server starts afresh."""
        if not count:
            return range(0)
        if self._ports is None or len(self._ports.ports) < count:
            self._ports = PortBlock(count)
        return self._ports.ports

    def delete(self) -> None:
        if not self.terminating:
            self._deleted.set()
            self._ended = PodTerminatedError(self.record.name, "Deleted")
            self._report(self.info)

    async def run(self) -> None:
        """Returns once the pod is deleted and nothing of it is left. Cancelling leaves its server running."""
        quick_exits = failed_boots = 0
        while self._running or not self.terminating:
            started = time.monotonic()
            try:
                code = await self._run_once()
                ending, detail = _describe(code), await asyncio.to_thread(servers.log_tail, self._log)
            except OSError as error:
                code, ending, detail = 1, "Could not be started", str(error)
            if self.terminating:
                break
            quick = time.monotonic() - started < _STEADY
            quick_exits = quick_exits + 1 if quick else 0
            failed_boots = failed_boots + 1 if quick and code not in _ENDED_FROM_OUTSIDE else 0
            self._note_exit(ending, detail, hopeless=failed_boots >= _STRIKES)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._deleted.wait(), backoff(quick_exits - 1, 0.2, _LONGEST_BACKOFF))
        try:
            await asyncio.to_thread(remove_tree, self.directory)
        except OSError as error:
            logger.warning("the files of pod %s remain: %s", self.record.name, error)

    @property
    def _log(self) -> Path:
        return self.directory / "stderr.log"

    def _note_exit(self, ending: str, detail: str, *, hopeless: bool) -> None:
        name = self.record.name
        logger.warning("pod %s: %s\n%s", name, ending, detail)
        self._ended = PodTerminatedError(name, ending)
        if hopeless:
            self._failure = PodContainerError(f"Pod {name} keeps failing as it starts. {ending}:\n{detail}")
        self._report(self.info)

    async def _run_once(self) -> int | None:
        """Gives the server's exit code, which only its parent can know."""
        if not self._running:
            self.record, self._child = await asyncio.to_thread(self._spawn)
            self._running, self._failure, self._ports = True, None, None
            self._report(self.info)
        async with task_group() as group:
            group.start_soon(self._stop_when_deleted, self._process)
            await self._process.exited()
        self._running = False
        await asyncio.to_thread(self._process.kill_session)
        return await asyncio.to_thread(self._child.wait) if self._child else None

    async def _stop_when_deleted(self, process: Process) -> None:
        await self._deleted.wait()
        await asyncio.to_thread(process.signal, signal.SIGTERM)
        await asyncio.sleep(STOP_GRACE)
        await asyncio.to_thread(process.signal, signal.SIGKILL)

    def _spawn(self) -> tuple[PodRecord, subprocess.Popen[bytes]]:
        record, scratch = self.record, self.directory / "run"
        remove_tree(scratch)
        scratch.mkdir(mode=0o700, parents=True)
        # The socket listens before the server starts, so the gateway dials at once and simply waits.
        with _listen(record) as listener, self._log.open("wb") as log:
            address, port = listener.getsockname()
            identity = {
                "POD_NAME": record.name,
                "POD_NAMESPACE": record.namespace,
                "POD_IP": address,
                "KT_SERVICE_NAME": record.service,
                "AIOKT_POD_CREDENTIAL": record.credential,
                "AIOKT_POD_DIR": str(scratch),
                "AIOKT_POD_LISTEN_FD": str(listener.fileno()),
                "AIOKT_POD_ORPHAN_TIMEOUT": str(_ORPHAN_TIMEOUT),
            }
            child = subprocess.Popen(
                servers.command("aiokt_pod"),
                env=self._env | identity,
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        record = replace(
            record,
            address=address,
            port=port,
            pid=child.pid,
            birth=Process.of(child.pid).birth,
            incarnation=secrets.token_hex(8),
            version=VERSION,
            restarts=record.restarts + bool(record.incarnation),
        )
        try:
            write_document(self.directory / POD_RECORD, asdict(record), durable=False)
        except OSError:
            child.kill()  # nobody could find it again
            child.wait()
            raise
        return record, child


def _listen(record: PodRecord) -> socket.socket:
    try:
        return servers.listen(record.address, record.port, or_any_port=True)
    except OSError:
        return servers.listen(LOOPBACK, 0)  # macOS has no other loopback address


def _describe(code: int | None) -> str:
    if code is None:
        return "Exited"
    if code >= 0:
        return f"Exited with code {code}"
    return f"Killed by {next((known.name for known in signal.Signals if known == -code), f'signal {-code}')}"
