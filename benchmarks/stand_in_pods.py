"""Thousands of pods in one process. Each has a port and speaks the pod's protocol, but starts no worker.

`python -m benchmarks.stand_in_pods SOCKET` takes orders there, one line of JSON a connection:
`[name, credential]` starts a pod and is answered with its port, and `[name, null]` ends it.
"""

import asyncio
import json
import secrets
import sys
from dataclasses import replace
from typing import Any

import uvloop
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from aiokt.wire.calls.operations import PEER
from aiokt.wire.codecs import dataclass_codec, decode_call, encode, plain
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import RESULT, Frame
from aiokt.wire.schema.loading import Abandoned, PodState, WorkerState
from aiokt.wire.schema.status import Interface, MethodInfo
from aiokt.wire.transport.accept import Handshake
from aiokt.wire.transport.sessions import CHALLENGE_HEADER, AcceptedSession, Greeting, SessionServer, proof
from aiokt_gateway.__main__ import _allow_many_connections

_INTERFACE = Interface({"": MethodInfo(is_async=True)})


class StandInPod:
    """It echoes a call's first argument, after as many seconds as the second says."""

    def __init__(self, name: str, credential: str, tasks: asyncio.TaskGroup) -> None:
        self._name, self._credential = name, credential
        self._state = PodState(life=secrets.token_hex(8), abandoned=Abandoned(), replays=(), edited=False)
        self.sessions = SessionServer(
            self._admit, lambda host: tasks.create_task(host()), silence_timeout=600
        )

    def handshake(self) -> Handshake:
        def respond(protocol: ServerProtocol, request: Request) -> Response:
            response = protocol.accept(request)
            response.headers[CHALLENGE_HEADER] = secrets.token_hex(8)
            return response

        return Handshake(respond, lambda link, *_: self.sessions.enter(link))

    async def _admit(
        self, hello: Greeting, _: str, known: AcceptedSession | None
    ) -> tuple[AcceptedSession, Greeting]:
        session = known or AcceptedSession(Callee(self._take_call, trusting=True))
        self._report(session.callee)
        return session, {"proof": proof(self._credential, f"pod:{self._name}", hello["challenge"])}

    def _report(self, gateway: Callee, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
        gateway.note("state", dataclass_codec.dump(self._state))

    def _take_call(self, gateway: Callee, frame: Frame) -> None:
        if frame[2] != PEER:
            (value, seconds), _ = decode_call(frame[6], "msgpack")
            answer = [RESULT, frame[1], encode(value, "msgpack")]
            asyncio.get_running_loop().call_later(seconds, gateway.finish, answer)
            return
        if frame[3] == "load":
            self._report(gateway, staged=plain.unpack(frame[6])["load"]["key"], interface=_INTERFACE)
        elif frame[3] == "activate":
            ready = WorkerState(secrets.token_hex(8), "ready")
            self._report(gateway, active=self._state.staged, staged=None, workers=1, processes=(ready,))
        elif frame[3] == "discard":
            self._report(gateway, staged=None)
        gateway.finish([RESULT, frame[1], plain.pack(None)])


async def _serve(path: str) -> None:
    pods: dict[str, tuple[StandInPod, asyncio.Server]] = {}

    async def obey(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        name, credential = json.loads(await reader.readline())
        if credential is None:
            pod, server = pods.pop(name)
            server.close()
            pod.sessions.close()
        else:
            pod = StandInPod(name, credential, tasks)
            server = await asyncio.get_running_loop().create_server(pod.handshake, "127.0.0.1", 0)
            pods[name] = pod, server
            writer.write(b"%d" % server.sockets[0].getsockname()[1])
        writer.close()

    async with asyncio.TaskGroup() as tasks, await asyncio.start_unix_server(obey, path, backlog=4096):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        for pod, _ in pods.values():
            pod.sessions.close()


if __name__ == "__main__":
    _allow_many_connections()
    uvloop.run(_serve(sys.argv[1]))
