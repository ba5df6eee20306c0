"""A real pod server, with the test in the gateway's place."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request

import psutil

from aiokt._code import host
from aiokt._code.packages import package_path
from aiokt.wire import codecs
from aiokt.wire.calls.operations import operate
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import CallLost
from aiokt.wire.schema.loading import Load, PodState
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt.wire.storage.blobs import digest_of, push
from aiokt.wire.transport.dial import dial
from aiokt.wire.transport.sessions import CHALLENGE_HEADER, Dialer, proof
from support.trees import write_tree

NAME, CREDENTIAL = "pod-0", "open sesame"
# Says when it is entered and exited, and holds a call until a file exists.
MANAGED = """
import asyncio, os
from aiokt._context import context

class Model:
    def __enter__(self): print("entered")
    def __exit__(self, *_): print("exited")
    def pid(self): return os.getpid()
    async def until(self, path):
        print("waiting")
        while not os.path.exists(path):
            await asyncio.sleep(0.01)
        return os.getpid(), context().draining
    async def until_draining_and(self, path):
        print("waiting")
        while not (context().draining and os.path.exists(path)):
            await asyncio.sleep(0.01)
        return "drained"
"""


class Pod:
    def __init__(self, directory, prelude, env):
        self.directory = directory
        self.states, self.lines, self.usage = [], [], []
        self._changed = asyncio.Event()
        self._revisions = itertools.count(1)
        self._carriers = []
        with socket.create_server(("127.0.0.1", 0)) as listener, open(directory / "stdout", "wb") as stdout:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            own = {
                "POD_NAME": NAME,
                "KT_SERVICE_NAME": "service",
                "AIOKT_POD_CREDENTIAL": CREDENTIAL,
                "AIOKT_POD_DIR": str(directory / "pod"),
                "AIOKT_POD_LISTEN_FD": str(listener.fileno()),
            }
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"{prelude}\nfrom aiokt_pod.__main__ import main; main()"],
                env=os.environ | own | env,
                pass_fds=[listener.fileno()],
                stdout=stdout,
            )

    @property
    def state(self):
        return self.states[-1]

    @property
    def texts(self):
        return [text for _time, _rank, _request_id, text in self.lines]

    def children(self):
        return [child.pid for child in psutil.Process(self.process.pid).children()]

    async def http_status(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with await asyncio.to_thread(opener.open, self.url + path) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    async def connect(self, credential=CREDENTIAL, **terms):
        link, headers = await dial(self.url, timeout=60)
        dialer = Dialer()
        dialer.caller.on_note = self._take_note
        hello = {"proof": proof(credential, f"gateway:{NAME}", headers[CHALLENGE_HEADER]), "challenge": "c"}
        welcome = await dialer.greet(link, hello | terms)
        assert welcome["proof"] == proof(CREDENTIAL, f"pod:{NAME}", "c")
        self.dialer = dialer
        self._carriers.append(carrier := asyncio.create_task(dialer.carry(link)))
        carrier.add_done_callback(lambda _: dialer.close(CallLost("the pod has gone")))

    def _take_note(self, topic, data):
        if topic == "state":
            self.states.append(dataclass_codec.load(PodState, data))
        elif topic == "lines":
            self.lines += data
        else:
            self.usage.append(data)
        self._changed.set()

    async def until(self, condition):
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def printed(self, text):
        await self.until(lambda: text in self.texts)

    async def operate(self, name, **arguments):
        return await operate(self.dialer.caller, name, arguments)

    async def push(self, blobs):
        await push(lambda name, arguments: self.operate(name, **arguments), blobs)

    async def stage(self, source, name, *, files=(), init_args=None, target=(), spec=(), **options):
        """Load `name` from a module `main` that holds `source`. A capitalised name is a class."""
        revision = next(self._revisions)
        project = self.directory / f"project-{revision}"
        write_tree(project, {"main.py": textwrap.dedent(source), **dict(files)})
        manifest, blobs = package_path(project)
        if init_args is not None:
            packed = codecs.encode(init_args, "msgpack", inline=True)
            blobs[init_args := digest_of(packed)] = packed
        await self.push(blobs)
        where = {"module": "main", "qualname": name, **dict(target)}
        code = Code(Target("cls" if name[0].isupper() else "fn", name, **where), manifest, (".",), init_args)
        options.setdefault("host", host(None))
        load = Load(f"key-{revision}", revision, ServiceSpec(code, **dict(spec)), **options)
        await self.operate("load", load=dataclass_codec.dump(load))
        return load.key

    async def deploy(self, source, name, **options):
        await self.operate("activate", key=await self.stage(source, name, **options))

    def start(self, method, *args, log=None, **options):
        """Send a call. The lines that it writes are added to `log`."""
        request = Request(self.dialer.caller, asyncio.get_running_loop().create_future())
        if log is not None:
            options.setdefault("logs", 1)
            request.on_log = lambda _, text: log.extend(text.decode().split("\n"))
        arguments = codecs.encode_call(args, {}, options.get("codec", "msgpack"))
        request.start("service", method, "request-id", options, arguments)
        return request

    async def call(self, method, *args, **options):
        return await result(self.start(method, *args, **options), options.get("codec", "msgpack"))

    async def exit_code(self):
        return await asyncio.to_thread(self.process.wait, 60)

    async def aclose(self):
        self.process.kill()
        await self.exit_code()
        await asyncio.gather(*self._carriers)


@contextlib.asynccontextmanager
async def running_pod(directory, prelude="", **env):
    pod = Pod(directory, prelude, env)
    try:
        await pod.connect()
        yield pod
    finally:
        await pod.aclose()


async def result(request, codec="msgpack"):
    """A call's value, a list of its items, or a dict of its lanes' values."""
    try:
        if (answer := await request.answer) is not None:
            return codecs.decode(answer, codec)
        if not request.has_lanes:
            return [codecs.decode(item, codec) async for item in request]
        lanes = {}
        with contextlib.suppress(StopAsyncIteration):
            while True:
                lane, _, value = await request.next_in_lane()
                lanes[lane] = codecs.decode(value, codec)
        return lanes
    except Failed as failed:
        failed.reraise()


async def is_unstarted(request):
    """Whether the call was refused in a way that lets the gateway route it again."""
    try:
        await request.answer
    except Failed as failed:
        return failed.unstarted
    return False


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def gone(*pids):
    """Wait until these processes have ended. They are not our children, so there is no event for it."""
    async with asyncio.timeout(60):
        while any(map(lives, pids)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
