import asyncio
import random
import struct

import msgpack
import pytest

from aiokt.wire.calls.fanout import Fanout, LanedFanout
from aiokt.wire.calls.relay import Relay
from aiokt.wire.calls.request import Failed
from aiokt.wire.calls.response import Response
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallLost, ProtocolError
from aiokt.wire.protocol.frames import (
    BEGIN,
    CALL,
    CANCEL,
    CHUNK,
    CHUNK_SIZE,
    CREDIT,
    ITEM,
    ITEM_COST,
    LANE,
    LOG,
    NOTE,
    WINDOW,
)
from aiokt.wire.schema.status import dropped_lines
from support.wire import Hop, echo, settle

pytestmark = pytest.mark.anyio


def whole(payload):
    return payload if isinstance(payload, bytes) else b"".join(payload)


class Worker(Hop):
    """Answers each call with `serve(response)`, which echoes unless told otherwise."""

    def __init__(self, serve=echo):
        super().__init__(self.on_call)
        self.serve, self.responses, self.tasks = serve, [], []

    def on_call(self, callee, frame):
        self.responses.append(Response(callee, frame))
        self.tasks.append(asyncio.create_task(self.serve(self.responses[-1])))


async def hold(response):
    pass


def relay_to(worker):
    return Hop(lambda callee, frame: Relay(callee, frame).forward(worker.caller))


def fanout_to(worker):
    return Hop(lambda callee, frame: Fanout(callee, frame).add(worker.caller, range(1), {}))


async def test_the_calls_of_one_tick_leave_together_and_a_lone_call_or_a_full_message_at_once():
    hop = Worker()
    for _ in range(50):
        hop.call()
    assert len(hop.outward) == 2
    hop.tick()
    assert [len(msgpack.unpackb(message)[1]) for message in hop.outward] == [1, 32, 17]


@pytest.mark.parametrize("seed", range(15))
async def test_any_interleaving_and_any_cuts_run_each_call_once_with_its_own_result(seed):
    chance = random.Random(seed)
    worker = Worker()
    front = relay_to(worker)
    sent = []
    for _ in range(400):
        action, hop = chance.random(), chance.choice([front, worker])
        if action < 0.15:
            value = chance.randbytes(chance.choice([0, 10, 70_000, 10, 10, 2 * CHUNK_SIZE + 1, WINDOW + 5]))
            sent.append((value, front.call(value)))
        elif action < 0.25:
            hop.reconnect()
        else:
            hop.step()
            await asyncio.sleep(0)
    await settle(front, worker)
    assert [whole(request.answer.result()) for _, request in sent] == [value for value, _ in sent]
    assert len(worker.responses) == len(sent)
    assert not (front.caller.calls or front.callee.calls or worker.caller.calls or worker.callee.calls)


async def test_a_generator_may_change_its_buffer_as_soon_as_the_item_is_sent():
    async def serve(response):
        response.open()
        buffer = bytearray(CHUNK_SIZE + 1)
        for letter in b"abc":
            buffer[:] = bytes([letter]) * len(buffer)
            await response.send([memoryview(buffer)])
        response.finish()

    hop = Worker(serve)
    stream = hop.call()
    hop.step()
    hop.far.detach()  # so that the chunks wait in the channel
    await asyncio.gather(*hop.tasks)
    hop.reconnect()
    await settle(hop)
    assert [set(whole(item)) async for item in stream] == [{97}, {98}, {99}]


async def test_acknowledged_messages_are_freed():
    hop = Worker()
    hop.call()
    await settle(hop)
    assert hop.far.backlog > 0
    hop.near.acknowledge()
    await settle(hop)
    assert hop.near.backlog == hop.far.backlog == 0


async def test_large_arguments_stay_with_the_caller_until_they_are_asked_for():
    hop = Worker(hold)
    hop.call(bytes(10 * WINDOW))
    hop.tick()
    assert sum(map(len, hop.outward)) < 100


async def test_a_small_call_overtakes_a_large_value_in_every_window():
    front = relay_to(worker := Worker())
    large, small = front.call(bytes(10 * WINDOW)), [front.call()]
    while not large.answer.done():
        for hop in front, worker:
            hop.step()
        await asyncio.sleep(0)
        if small[-1].answer.done():
            small.append(front.call())
    assert len(small) > 10


async def test_an_unread_stream_stops_at_its_window_and_holds_up_no_other_call():
    produced = 0

    async def serve(response):
        nonlocal produced
        if response.body != b"stream":
            return response.finish(b"done")
        response.open()
        while not response.cancelled:
            produced += 1
            await response.send(b"")
        response.finish()

    hop = Worker(serve)
    stream = hop.call(b"stream")
    await settle(hop)
    assert produced == WINDOW // ITEM_COST
    other = hop.call()
    await settle(hop)
    assert other.answer.result() == b"done"
    for _ in range(produced):
        await anext(stream)
    await settle(hop)
    assert produced == 2 * WINDOW // ITEM_COST
    stream.cancel()
    await settle(hop)
    assert not hop.caller.calls


async def test_a_cancelled_call_keeps_its_place_until_the_callee_ends_it():
    worker = Worker(hold)
    front = relay_to(worker)
    request = front.call()
    await settle(front, worker)
    request.cancel()
    await settle(front, worker)
    assert worker.responses[0].cancelled and front.caller.calls
    worker.responses[0].finish(b"late")
    await settle(front, worker)
    assert not front.caller.calls


async def test_the_end_of_a_session_fails_the_caller_and_cancels_the_callee():
    hop = Worker(hold)
    request = hop.call()
    await settle(hop)
    hop.near.close(CallLost("gone"))
    hop.far.close(CallLost("gone"))
    assert type(request.answer.exception().exception()) is CallLost
    assert hop.responses[0].cancelled


@pytest.mark.parametrize(
    "frame",
    [
        [CALL, 7],
        [CALL, 7, "s", "m", "i", {"timeout": "soon"}, b""],
        [CALL, 7, "s", "m", "i", {"new": [[]]}, b""],
        [CALL, 7, "s" * 10_000, "m", "i", {}, b""],
        [99, 7],
        [[], 7],
    ],
)
async def test_a_malformed_frame_fails_its_own_call_alone(frame):
    hop = Worker()
    hop.far.receive(msgpack.packb([0, [frame, [CALL, 8, "s", "m", "i", {}, b"fine"]]]))
    await asyncio.sleep(0)
    hop.tick()
    refusal, result = msgpack.unpackb(hop.homeward[0])[1]
    assert refusal[1] == 7 and type(Failed(refusal[3], False).exception()) is ProtocolError
    assert result[1:] == [8, b"fine"]


@pytest.mark.parametrize("message", [b"", b"\xc1", [0], [0, 1], [5, []], [0, [1]], [0, [["x", "y"]]]])
async def test_a_message_that_names_no_call_ends_the_session(message):
    with pytest.raises(ProtocolError):
        Worker().far.receive(message if isinstance(message, bytes) else msgpack.packb(message))


async def test_damaged_messages_raise_nothing_but_protocol_errors():
    chance, refused = random.Random(1), 0
    frames = [
        [CALL, 1, "s", "m", "i", {"logs": 1}, None],
        [BEGIN, 1, [3]],
        [CHUNK, 1, b"abc"],
        [ITEM, 1, None],
        [LANE, 1, 0, [CREDIT, 0, 5]],
        [NOTE, 0, "t", b"\xc0"],
        [CREDIT, 1, 9],
        [CANCEL, 1],
    ]
    sound = msgpack.packb([0, frames])
    chunk = struct.pack("!cQQq", b"\xc1", 0, 1, -1) + b"abc"
    for _ in range(3000):
        damaged = bytearray(chance.choice([sound, sound, chunk]))
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            Hop(Response).far.receive(bytes(damaged))
        except ProtocolError:
            refused += 1
    assert 0 < refused < 3000


@pytest.mark.parametrize("hop_to", [relay_to, fanout_to])
async def test_a_hop_refuses_data_sent_without_credit(hop_to):
    worker = Worker(hold)
    front = hop_to(worker)
    request = front.call()
    front.caller.send([CHUNK, request.call, memoryview(b"unasked")])
    await settle(front, worker)
    assert "without credit" in str(request.answer.exception().exception())
    assert worker.responses[0].cancelled


def gang_of(workers):
    """A gateway over two pods, each over two of the workers."""

    def fan(kind, hops, width):
        def on_call(callee, frame):
            fanout, first = kind(callee, frame), frame[5].get("lanes", 0)
            for index, hop in enumerate(hops):
                start = first + index * width
                fanout.add(hop.caller, range(start, start + width), {"lanes": start})

        return Hop(on_call)

    pods = [fan(Fanout, workers[:2], 1), fan(Fanout, workers[2:], 1)]
    return [fan(LanedFanout, pods, 2), *pods, *workers]


async def test_a_fanout_gives_every_lane_its_large_value():
    hops = gang_of([Worker() for _ in range(4)])
    value = random.Random(0).randbytes(2 * WINDOW + 1)
    request = hops[0].call(value)
    await settle(*hops)
    answers = [await request.next_in_lane() for _ in range(4)]
    assert {lane: whole(payload) for lane, _, payload in answers} == dict.fromkeys(range(4), value)
    assert not any(hop.caller.calls or hop.callee.calls for hop in hops)


async def test_the_first_failure_of_a_fanout_arrives_while_other_lanes_are_stuck():
    workers = [Worker(hold) for _ in range(4)]
    hops = gang_of(workers)
    request = hops[0].call()
    await settle(*hops)
    workers[1].responses[0].fail(pack_failure(KeyError("rank 1")))
    await settle(*hops)
    assert type(request.answer.exception().exception()) is KeyError
    assert all(workers[rank].responses[0].cancelled for rank in (0, 2, 3))
    assert hops[1].caller.calls and hops[2].caller.calls


@pytest.mark.parametrize("hop_to", [relay_to, fanout_to])
async def test_lines_that_a_congested_caller_misses_are_counted(hop_to):
    worker, heard = Worker(hold), []
    front = hop_to(worker)
    request = front.call()
    request.on_log = lambda _, text: heard.append(text.decode())
    await settle(front, worker)
    for congested, text in (True, b"a\nb"), (True, b"c"), (False, b"d"), (True, b"e"):
        front.callee.congested = lambda congested=congested: congested
        worker.callee.send([LOG, worker.responses[0].call, "pod", text])
        await settle(front, worker)
    worker.responses[0].finish()
    await settle(front, worker)
    assert heard == [dropped_lines(3), "d", dropped_lines(1)]
