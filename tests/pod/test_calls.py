"""Calls to one real pod, as its gateway would send them."""

import asyncio

import pytest

from aiokt._context import context
from aiokt.wire import codecs
from aiokt.wire.errors import CallLost, CallTimeout, MethodNotFound, SerializationError
from aiokt.wire.protocol.frames import ITEM_COST, WINDOW
from aiokt.wire.schema.status import MethodInfo
from support.pods import NAME, result, running_pod

pytestmark = pytest.mark.anyio

SOURCE = """
import asyncio, dataclasses, functools, threading, time
from aiokt._context import context

@dataclasses.dataclass
class Point:
    x: int

def passes_through(function):
    return functools.wraps(function)(lambda *args: function(*args))

class Model:
    def __init__(self):
        self.events, self.gate = [], threading.Event()
    def echo(self, value): return value
    async def echo_async(self, value, /, *, unused=None): return value
    def kind_of(self, point: Point): return type(point).__name__
    @passes_through
    async def wrapped(self): return "awaited"
    def lazy(self): return (n * n for n in range(3))
    async def lazy_later(self): return (n * n for n in range(3))
    @staticmethod
    def static(): return 1
    @property
    def costly(self): raise AssertionError
    def _private(self): pass
    def who(self):
        here = context()
        return [here.request_id, here.service, here.replica, here.revision, here.model_id, here.world_size]
    def hold(self, label):
        self.events.append(label)
        print(label)
        self.gate.wait()
    async def release(self): self.gate.set()
    async def take_events(self):
        events, self.events = self.events, []
        return events
    async def forever(self): await asyncio.Event().wait()
    def spin(self):
        while not context().cancelled:
            time.sleep(0.01)
    def count(self):
        try:
            for n in range(10**9):
                yield threading.get_ident()
        finally:
            self.events.append(n)
    async def count_async(self):
        try:
            for n in range(10**9):
                yield threading.get_ident()
        finally:
            self.events.append(n)
"""


@pytest.fixture(scope="module")
async def pod(tmp_path_factory):
    async with running_pod(tmp_path_factory.mktemp("calls")) as pod:
        await pod.deploy(SOURCE, "Model", threads=2)
        yield pod


def ended(request):
    event = asyncio.Event()
    request.on_end = lambda _: event.set()
    return event


@pytest.mark.parametrize("method", ["echo", "echo_async"])
@pytest.mark.parametrize("size", [0, 5_000_000])
async def test_values_of_any_size(pod, method, size):
    assert await pod.call(method, bytes(size)) == bytes(size)


async def test_an_http_call_is_answered_in_one_part(pod):
    answer = await pod.start("echo", bytes(500_000), http=True).answer
    assert len(answer) == 1
    assert codecs.decode(answer, "msgpack") == bytes(500_000)


async def test_the_interface(pod):
    methods = pod.state.interface.methods
    assert methods["echo"] == MethodInfo(parameters=("value",))
    assert methods["echo_async"] == MethodInfo(is_async=True, parameters=("unused",))
    assert methods["count_async"] == MethodInfo(streams=True, is_async=True)
    assert "static" in methods
    assert not {"costly", "_private", ""} & methods.keys()


@pytest.mark.parametrize("method", ["_private", "__init__", "costly", "gate", "typo", ""])
async def test_only_public_methods_can_be_called(pod, method):
    with pytest.raises(MethodNotFound, match="Its methods: count, count_async, echo"):
        await pod.call(method)


async def test_a_plain_function_may_return_an_awaitable_or_a_generator(pod):
    assert await pod.call("wrapped") == "awaited"
    assert await pod.call("lazy") == await pod.call("lazy_later") == [0, 1, 4]


async def test_json_arguments_take_their_declared_types(pod):
    assert await pod.call("kind_of", {"x": 1}, codec="json") == "Point"
    assert await pod.call("kind_of", {"x": 1}) == "dict"


@pytest.mark.parametrize("codec", ["pickle", "pickle+json"])
async def test_pickle_is_refused_unless_allowed(pod, codec):
    with pytest.raises(SerializationError, match="Serialization format 'pickle' not allowed") as caught:
        await pod.call("echo", 1, codec=codec)
    assert caught.value.status_code == 400


async def test_the_route_must_name_the_target(pod):
    assert await pod.call("echo", 1, route="Model") == 1
    with pytest.raises(MethodNotFound, match="it runs 'Model'"):
        await pod.call("echo", 1, route="Other")


async def test_the_context(pod):
    assert await pod.call("who", model_id="m") == ["request-id", "service", NAME, 1, "m", 1]
    outside = context()
    assert (outside.request_id, outside.service, outside.rank, outside.cancelled) == (None, None, 0, False)


@pytest.mark.parametrize("method", ["forever", "spin"])
async def test_a_timeout_cancels(pod, method):
    with pytest.raises(CallTimeout):
        await pod.call(method, timeout=0.05)


async def test_a_cancelled_call_keeps_its_thread_and_a_queued_one_never_gets_one(pod):
    running = [pod.start("hold", label) for label in ("one", "two")]
    queued = pod.start("hold", "queued")
    await pod.printed("one")
    await pod.printed("two")
    first_ended, queued_ended = ended(running[0]), ended(queued)
    running[0].cancel()
    queued.cancel()
    await queued_ended.wait()
    assert not first_ended.is_set()
    await pod.call("release")
    await result(running[1])
    await first_ended.wait()
    assert sorted(await pod.call("take_events")) == ["one", "two"]


@pytest.mark.parametrize("method", ["count", "count_async"])
async def test_a_generator_waits_for_its_reader_and_is_closed_on_cancel(pod, method):
    request = pod.start(method)
    assert await request.answer is None
    assert len({await anext(request) for _ in range(1000)}) == 1  # on one thread
    for _ in range(200):  # time for the generator to run ahead, if nothing held it
        await pod.call("echo", 1)
    over = ended(request)
    request.cancel()
    await over.wait()
    [produced] = await pod.call("take_events")
    assert 999 <= produced <= 1000 + WINDOW // ITEM_COST + 1


@pytest.mark.parametrize("method", ["count", "count_async"])
async def test_a_timeout_ends_a_stream_that_no_one_reads(pod, method):
    await ended(request := pod.start(method, timeout=0.5)).wait()
    with pytest.raises(CallTimeout):
        await result(request)
    await pod.call("take_events")  # the pod is shared, and other tests read its events


async def test_a_new_session_ends_the_old_one(pod):
    waiting, states = pod.start("forever"), len(pod.states)
    await pod.call("echo", 1)
    await pod.connect()
    with pytest.raises(CallLost):
        await result(waiting)
    assert await pod.call("echo", 2) == 2
    assert len(pod.states) > states
