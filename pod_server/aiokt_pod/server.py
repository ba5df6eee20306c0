"""The pod server's face: its port, its one session with the gateway, and its reasons to exit."""

import asyncio
import hmac
import re
import secrets
import signal
import socket
from dataclasses import replace
from http import HTTPStatus

from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import AuthError, GatewayUnavailable
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.schema import reported_load
from aiokt.wire.schema.data import DATA_PATH, OWN_POD_VARIABLE
from aiokt.wire.schema.loading import POD_PORT, PodState
from aiokt.wire.schema.status import EVENT_LIMIT
from aiokt.wire.transport.accept import Handshake
from aiokt.wire.transport.dial import CHANNEL_PATH
from aiokt.wire.transport.link import Link
from aiokt.wire.transport.sessions import (
    CHALLENGE_HEADER,
    LINGER,
    AcceptedSession,
    Greeting,
    SessionExpired,
    SessionServer,
    proof,
)
from aiokt_pod.coalescing import Coalescer
from aiokt_pod.data.serving import PodData
from aiokt_pod.logs.publisher import LogPublisher
from aiokt_pod.pod import Pod
from aiokt_pod.settings import PodSettings
from aiokt_pod.supervisor.process import WorkerSpawner
from aiokt_pod.supervisor.replays import ReplayStore
from aiokt_pod.supervisor.worker_supervisor import PodContext
from aiokt_pod.usage import Meter

ROUTES = (CHANNEL_PATH, "/health", "/ready")
_GATEWAY_TIMEOUT = 30.0
_USAGE_INTERVAL = 5.0
_LOAD_INTERVAL = 0.05  # however many workers report
_ORPHAN_BEAT = 1.0
_FAREWELL_TIMEOUT = 2.0


class Server:
    def __init__(
        self, settings: PodSettings, logs: LogPublisher, spawner: WorkerSpawner, tasks: asyncio.TaskGroup
    ) -> None:
        self._settings = settings
        self._logs = logs
        replays = ReplayStore(settings.directory / "replays")
        self._socket = _listening_socket(settings.listen_fd)
        own_grant = secrets.token_hex(16)
        own_url = f"http://{_own_address(self._socket)}{DATA_PATH}/{own_grant}"
        settings = replace(settings, identity=settings.identity | {OWN_POD_VARIABLE: own_url})
        self._data = PodData(settings, own_grant)
        self._data.objects.on_change = self._report
        on_load = Coalescer(self._report_load, _LOAD_INTERVAL).request
        context = PodContext(tasks, spawner, logs, replays, self._report, self._tell, on_load)
        self._pod = Pod(settings, context, self._data)
        self._tasks = tasks
        self._session_server = SessionServer(
            self._admit, lambda host: tasks.create_task(host()), silence_timeout=_GATEWAY_TIMEOUT
        )
        self._session: AcceptedSession | None = None
        self._reported: PodState | None = None
        self._reported_load: reported_load.ReportedLoad | None = None
        self._stop = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, self._stop.set)
        self._settings.directory.mkdir(parents=True, exist_ok=True)
        listener = await loop.create_server(self._handshake, sock=self._socket)
        loops = self._report_usage(), self._stop_if_orphaned(), self._data.objects.keep_confirming()
        chores = [self._tasks.create_task(each) for each in loops]
        await self._stop.wait()
        await self._pod.aclose(self._has_gateway)
        for chore in chores:
            chore.cancel()
        listener.close()
        await self._data.aclose()
        link = self._session.link if self._session else None
        self._session_server.close()
        if link is not None:
            await asyncio.wait([link.closed], timeout=_FAREWELL_TIMEOUT)
        await asyncio.to_thread(self._logs.close)

    def _handshake(self) -> Handshake:
        return Handshake(self._respond, self._enter)

    def _enter(self, link: Link, request: Request, reply: Response) -> None:
        if (grant := _grant_in(request)) is not None:
            self._data.enter(link, grant)
        else:
            self._session_server.enter(link, reply.headers[CHALLENGE_HEADER])

    def _respond(self, protocol: ServerProtocol, request: Request) -> Response:
        if (grant := _grant_in(request)) is not None:
            if self._data.admits(grant):
                return protocol.accept(request)
            return protocol.reject(HTTPStatus.NOT_FOUND, "the pod no longer has it")
        path = request.path.partition("?")[0]
        if path not in ROUTES:
            return protocol.reject(HTTPStatus.NOT_FOUND, "Call the service through its gateway.\n")
        if path == CHANNEL_PATH:
            response = protocol.accept(request)
            response.headers[CHALLENGE_HEADER] = secrets.token_urlsafe(18)
            return response
        if path == "/health":
            response = protocol.reject(HTTPStatus.OK, "healthy\n")
            response.headers["X-Aiokt-Tasks"] = str(len(asyncio.all_tasks()))  # where a leak shows
            return response
        if self._pod.state().workers:
            return protocol.reject(HTTPStatus.OK, "ready\n")
        return protocol.reject(HTTPStatus.SERVICE_UNAVAILABLE, "not ready\n")

    async def _admit(
        self, hello: Greeting, challenge: str, known: AcceptedSession | None
    ) -> tuple[AcceptedSession, Greeting]:
        name, credential = self._settings.name, self._settings.credential
        given, theirs = hello.get("proof"), hello.get("challenge")
        expected = proof(credential, f"gateway:{name}", challenge)
        is_well_formed = all(isinstance(text, str) and text.isascii() for text in (given, theirs))
        if not (is_well_formed and hmac.compare_digest(str(given), expected)):
            raise AuthError(f"This is the pod {name}, and the gateway does not hold its service's credential")
        if (epoch := hello.get("epoch", 0)) < self._pod.calls.epoch:
            error = GatewayUnavailable(f"a later gateway has taken {name} over")
            vars(error)["proof"] = proof(credential, f"fence:{name}", str(theirs))
            raise error
        if known is None and hello.get("session"):
            raise SessionExpired
        self._pod.calls.epoch = epoch
        session = known or self._open_session(hello)
        self._expire_unclaimed_in(hello.get("linger", LINGER))
        asyncio.get_running_loop().call_soon(self._logs.flush)  # by then the link carries the session
        return session, {"proof": proof(credential, f"pod:{name}", str(theirs))}

    def _open_session(self, hello: Greeting) -> AcceptedSession:
        if self._session is not None:
            self._session_server.end(self._session)
        callee = Callee(self._pod.take_call, trusting=True)
        self._session = session = AcceptedSession(
            callee, self._pod.take_note, self._forget_session, linger=hello.get("window", LINGER)
        )
        session.on_ending = self._pod.detach
        self._pod.calls.attach(callee)
        if self._pod.sessions:
            callee.note("sessions", self._pod.sessions)
        self._logs.send_to(session.channel)
        self._reported = self._reported_load = None
        self._report()
        self._data.gateway.attach(callee, session.linger)
        return session

    def _forget_session(self) -> None:
        session, self._session = self._session, None
        self._logs.send_to(None)
        self._data.gateway.detach()
        # Unless the gateway took its leave, the window has passed while its session lingered.
        self._expire_unclaimed_in(session.linger if session and session.said_bye else 0)

    def _expire_unclaimed_in(self, seconds: float) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(seconds, self._expire_unclaimed)

    def _expire_unclaimed(self) -> None:
        # No client can come back through a gateway that is away. Its return or its end sets the next limit.
        if self._session is None or self._has_gateway():
            self._pod.calls.expire_unclaimed()

    def _has_gateway(self) -> bool:
        return self._session is not None and self._session.link is not None

    def _report(self) -> None:
        if self._session is not None and (state := self._pod.state()) != self._reported:
            self._reported = state
            self._report_load()  # the workers may be others now, and the state may bring them calls
            self._session.callee.note("state", dataclass_codec.dump(state))

    def _report_load(self) -> None:
        if self._session is not None and (load := self._pod.reported_load()) != self._reported_load:
            self._reported_load = load
            self._session.callee.note(reported_load.TOPIC, load and list(load))

    def _tell(self, event: str) -> None:
        if self._session is not None and self._has_gateway():
            self._session.callee.note("event", event[:EVENT_LIMIT])
        else:
            self._logs.say(event)  # which waits for the next gateway

    async def _report_usage(self) -> None:
        meter = Meter()
        while True:
            await asyncio.sleep(_USAGE_INTERVAL)
            self._logs.flush()
            workers = [process.pid for process in self._pod.spawner.processes]
            usage = await asyncio.to_thread(meter.read, workers, self._gpus())
            if self._session is not None:
                self._session.callee.note("usage", dataclass_codec.dump(usage))

    def _gpus(self) -> str | None:
        group = self._pod.active
        if group is None or not ((pod := group.load.spec.pod).gpus or pod.gpu_fraction or pod.gpu_memory):
            return None
        return group.environment.env.get("CUDA_VISIBLE_DEVICES", "")

    async def _stop_if_orphaned(self) -> None:
        if (timeout := self._settings.orphan_timeout) is None:
            return
        alone = 0.0
        while (alone < timeout or self._pod.jobs.worth_staying_for) and self._settings.directory.exists():
            await asyncio.sleep(_ORPHAN_BEAT)
            alone = 0.0 if self._has_gateway() else alone + _ORPHAN_BEAT
        if self._session is not None and self._session.link is None:
            self._session_server.end(self._session)
        self._pod.calls.expire_unclaimed()
        self._stop.set()


def _grant_in(request: Request) -> str | None:
    found = re.fullmatch(f"{DATA_PATH}/([0-9a-f]+){CHANNEL_PATH}", request.path)
    return found[1] if found else None


def _own_address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = "127.0.0.1" if host in ("::", "0.0.0.0") else host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listening_socket(descriptor: int | None) -> socket.socket:
    if descriptor is not None:
        listener = socket.socket(fileno=descriptor)
        listener.set_inheritable(False)
        return listener
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", POD_PORT), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", POD_PORT))
