"""The pod server's face: its port, its one session with the gateway, and its reasons to exit."""

import asyncio
import hmac
import secrets
import signal
import socket
from http import HTTPStatus

from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from aiokt.wire import shapes
from aiokt.wire.accept import Handshake
from aiokt.wire.dial import CHANNEL_PATH
from aiokt.wire.errors import AuthError
from aiokt.wire.loading import POD_PORT, PodState
from aiokt.wire.sessions import CHALLENGE_HEADER, Greeting, Lobby, Session, proof
from aiokt.wire.sides import Callee
from aiokt_pod.journal import Journal
from aiokt_pod.pod import Pod
from aiokt_pod.process import Nursery
from aiokt_pod.settings import Settings
from aiokt_pod.usage import Meter

ROUTES = (CHANNEL_PATH, "/health", "/ready")
_GATEWAY_PATIENCE = 30.0
_USAGE_INTERVAL = 5.0
_ORPHAN_BEAT = 1.0
_FAREWELL_PATIENCE = 2.0


class Server:
    def __init__(self, settings: Settings, journal: Journal, nursery: Nursery) -> None:
        self._settings = settings
        self._journal = journal
        self._pod = Pod(settings, journal, nursery, self._report)
        self._lobby = Lobby(self._admit, patience=_GATEWAY_PATIENCE)
        self._session: Session | None = None
        self._reported: PodState | None = None
        self._stop = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, self._stop.set)
        self._settings.directory.mkdir(parents=True, exist_ok=True)
        listener = await loop.create_server(self._handshake, sock=_listening_socket(self._settings.listen_fd))
        async with asyncio.TaskGroup() as tasks:
            chores = [tasks.create_task(self._report_usage()), tasks.create_task(self._stop_if_orphaned())]
            await self._stop.wait()
            await self._pod.aclose()
            for chore in chores:
                chore.cancel()
        listener.close()
        link = self._session.link if self._session else None
        await self._lobby.aclose()
        if link is not None:
            await asyncio.wait([link.closed], timeout=_FAREWELL_PATIENCE)
        await asyncio.to_thread(self._journal.close)

    def _handshake(self) -> Handshake:
        return Handshake(
            self._respond, lambda link, reply: self._lobby.enter(link, reply.headers[CHALLENGE_HEADER])
        )

    def _respond(self, protocol: ServerProtocol, request: Request) -> Response:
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
        self, hello: Greeting, challenge: str, known: Session | None
    ) -> tuple[Session, Greeting]:
        name, credential = self._settings.name, self._settings.credential
        given, theirs = hello.get("proof"), hello.get("challenge")
        expected = proof(credential, f"gateway:{name}", challenge)
        is_well_formed = all(isinstance(text, str) and text.isascii() for text in (given, theirs))
        if not (is_well_formed and hmac.compare_digest(str(given), expected)):
            raise AuthError(f"This is the pod {name}, and the gateway does not hold its service's credential")
        asyncio.get_running_loop().call_soon(self._journal.flush)  # by then the link carries the session
        return known or self._open_session(), {"proof": proof(credential, f"pod:{name}", str(theirs))}

    def _open_session(self) -> Session:
        if self._session is not None:
            self._lobby.end(self._session)
        self._session = session = Session(
            Callee(self._pod.take_call, trusting=True), self._pod.take_note, self._forget_session
        )
        self._reported = None
        self._report()
        self._journal.send_to(session.channel)
        return session

    def _forget_session(self) -> None:
        self._session = None
        self._journal.send_to(None)

    def _report(self) -> None:
        if self._session is not None and (state := self._pod.state()) != self._reported:
            self._reported = state
            self._session.callee.note("state", shapes.dump(state))

    async def _report_usage(self) -> None:
        meter = Meter()
        while True:
            await asyncio.sleep(_USAGE_INTERVAL)
            self._journal.flush()
            workers = [process.pid for process in self._pod.nursery.processes]
            usage = await asyncio.to_thread(meter.read, workers, self._gpus())
            if self._session is not None:
                self._session.callee.note("usage", shapes.dump(usage))

    def _gpus(self) -> str | None:
        crew = self._pod.active
        if crew is None or not ((pod := crew.load.spec.pod).gpus or pod.gpu_fraction or pod.gpu_memory):
            return None
        return crew.launch.env.get("CUDA_VISIBLE_DEVICES", "")

    async def _stop_if_orphaned(self) -> None:
        if (timeout := self._settings.orphan_timeout) is None:
            return
        alone = 0.0
        while (alone < timeout or self._pod.jobs.worth_staying_for) and self._settings.directory.exists():
            await asyncio.sleep(_ORPHAN_BEAT)
            alone = 0.0 if self._session and self._session.link else alone + _ORPHAN_BEAT
        if self._session is not None and self._session.link is None:
            self._lobby.end(self._session)
        self._stop.set()


def _listening_socket(descriptor: int | None) -> socket.socket:
    if descriptor is not None:
        listener = socket.socket(fileno=descriptor)
        listener.set_inheritable(False)
        return listener
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", POD_PORT), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", POD_PORT))
