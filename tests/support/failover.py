"""Clients, gateways and pods made of the real I/O-free parts, joined by queues that a seeded test empties."""

import asyncio
import collections
import contextlib
import itertools
import time

from aiokt.wire.calls.fanout import Fanout
from aiokt.wire.calls.relay import Relay
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.calls.response import Response
from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallLost, PodTerminatedError
from aiokt.wire.protocol.channel import Channel
from aiokt.wire.protocol.endpoints import Callee, Caller, join
from aiokt.wire.protocol.frames import ERROR, LOG
from aiokt.wire.schema.resuming import Holdings
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.control.lives import PodLives
from aiokt_gateway.control.records import Record
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.gang import Gang
from aiokt_gateway.routing.origin import Origin, Origins
from aiokt_gateway.routing.resumer import Resumer
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_pod.calls.held import HeldCalls
from support.wire import Pipe

CONCURRENCY = 2
INLINE_LIMIT = 1024


def value(key, index, size):
    return f"{key}/{index}/".encode().ljust(size, bytes([index % 251]))


def whole(payload):
    return payload if isinstance(payload, bytes) else b"".join(payload)


class World:
    def __init__(self, random, *, gang):
        self.random, self.is_gang = random, gang
        self.serving = Serving()
        self.due = []  # ends of ticks and timers, in no particular order
        self.pipes = {}  # each with the channel that it leads to
        self.tasks = []
        self.runs = collections.defaultdict(list)  # by key: the pods that started it
        self.record = Record("", 0.0)  # as it is stored
        self.numbers = itertools.count(1)
        self.pods = [ModelPod(self) for _ in range(3)]
        self.clients = [ModelClient(self, name) for name in "ab"]
        self.gateway = ModelGateway(self)

    def channel(self, endpoint):
        return Channel(endpoint, self.due.append)

    def link(self, near, far):
        for sender, receiver in (near, far), (far, near):
            self.cut(to=receiver)
            sender.attach(pipe := Pipe())
            self.pipes[receiver] = pipe

    def cut(self, to):
        self.pipes.pop(to, None)

    async def pause(self):
        """Until the test's dice say so."""
        event = asyncio.Event()
        self.due.append(event.set)
        await event.wait()

    def moves(self):
        moves = [
            lambda to=to: to.receive(self.pipes[to].popleft()) for to, pipe in self.pipes.items() if pipe
        ]
        moves += [lambda: self.due.pop(self.random.randrange(len(self.due)))()] * min(len(self.due), 4)
        return moves + (self.gateway.moves() if self.gateway else [])

    async def step(self):
        """Make one move. False if there was none to make."""
        for _ in range(4):
            if moves := self.moves():
                self.random.choice(moves)()
            await asyncio.sleep(0)
            if moves:
                return True
        return False

    def kill_gateway(self):
        """What it had sent may still arrive, or some of it."""
        for channel in self.gateway.channels:
            self.cut(to=channel)
            for _ in range(self.random.randint(0, len(channel.carrier or ()))):
                channel.carrier.pop()
            channel.detach()
        self.gateway = None

    def start_gateway(self):
        self.gateway = ModelGateway(self)

    def replace_pod(self):
        dead = self.pods.pop(self.random.randrange(len(self.pods)))
        dead.die()
        self.pods.append(ModelPod(self))
        if self.gateway:
            self.gateway.pod_removed(dead)


class ModelPod:
    def __init__(self, world):
        self.world, self.name = world, f"pod-{next(world.numbers)}"
        self.calls = HeldCalls(self._run_call, lambda: world.due.append(self.report))
        self.channel = self.reported = None
        self.running, self.most_running, self.order = 0, 0, []
        self.alive = True
        join(worker := Caller(), Callee(self._start))
        self.worker = worker

    def accept(self, gateway):
        self.lose_gateway()
        callee = Callee(self.calls.take, trusting=True)
        callee.on_note = lambda _, data: self.calls.release(*data)
        self.channel, self.reported = self.world.channel(callee), None
        self.world.link(gateway, self.channel)
        self.calls.attach(callee)
        self.report()

    def lose_gateway(self):
        if self.channel is not None:
            self.world.cut(to=self.channel)
            self.calls.detach()
            self.channel.close(CallLost())
            self.channel = None

    def die(self):
        self.alive = False
        self.lose_gateway()

    def report(self):
        if self.channel is not None and self.reported != self.calls.holdings:
            self.reported = self.calls.holdings
            self.channel.endpoint.note("state", dataclass_codec.dump(self.reported))

    def _run_call(self, upstream, frame):
        if (lane := frame[5].get("lanes")) is None:
            Relay(upstream, frame).forward(self.worker)
        else:
            Fanout(upstream, frame).add(self.worker, range(lane, lane + 1), frame[5])

    def _start(self, callee, frame):
        self.world.tasks.append(asyncio.create_task(self._work(callee, Response(callee, frame), frame)))

    async def _work(self, callee, response, frame):
        if frame[6] is None:  # output of no call goes to the oldest, even before its arguments have come
            callee.send([LOG, response.call, "", b"unrelated"])
        try:
            key, items, size, lines, _ = plain.unpack(whole(await response.arguments()))
        except CallLost as error:
            response.fail(pack_failure(error))
            return
        if not self.alive:
            return
        self.world.runs[key].append(self.name)
        self.order += [key] * (frame[6] is not None)
        self.running += (limited := "broadcast" not in frame[5])
        self.most_running = max(self.most_running, self.running)
        for line in range(lines):
            callee.send([LOG, response.call, self.name, b"%d" % line])
            await self.world.pause()
        if items:
            response.open()
        for index in range(items):
            await response.send(value(key, index, size))
            await self.world.pause()
        await self.world.pause()
        self.running -= limited
        response.finish(b"" if items else value(key, 0, size))


class ModelGateway:
    def __init__(self, world):
        self.world, self.record, self.channels = world, world.record, []
        self.origins = Origins(next(world.numbers), lambda _, callback: world.due.append(callback))
        self.router = ServiceRouter("service")
        self.resumer = Resumer(self.router, self.origins)
        self.lives = PodLives(self.origins.next_stamp)
        self.gang = Gang(self.router, lambda: None, lambda: True) if world.is_gang else None
        self.destinations, self.dialled = {}, set()
        self.router.on_starved = self.wake
        self.wake()

    def wake(self):
        self.is_due = True

    def moves(self):
        world = self.world
        moves = [lambda pod=pod: self._dial(pod) for pod in world.pods if pod not in self.dialled]
        moves += [lambda c=client: c.connect(self) for client in world.clients if client.wants(self)]
        return moves + [self.reconcile] * self.is_due + [self._store] * (self.record is not world.record)

    def _store(self):
        self.world.record = self.record
        self.wake()

    def _destination(self, pod):
        if pod not in self.destinations:
            self.destinations[pod] = Destination(pod.name, Caller(), pod.name, capacity=CONCURRENCY)
        return self.destinations[pod]

    def _dial(self, pod):
        def take_note(topic, data):
            if topic == "state":
                destination.take_holdings("life", dataclass_codec.load(Holdings, data))
                self.wake()
            else:
                destination.take_note(topic, data)

        destination = self._destination(pod)
        destination.caller.on_note = take_note
        self.dialled.add(pod)
        self.channels.append(channel := self.world.channel(destination.caller))
        pod.accept(channel)

    def pod_removed(self, pod):
        destination = self._destination(pod)
        for channel in self.channels:
            if channel.endpoint is destination.caller:
                self.world.cut(to=channel)
        self.reconcile()
        destination.caller.close(PodTerminatedError(pod.name))

    def reconcile(self):
        self.is_due = False
        pods = [self._destination(pod) for pod in self.world.pods]
        self.record = self.lives.update(self.record, pods, ())
        routed = [pod for pod in pods if pod.has_answered and pod.life in self.world.record.lives]
        if self.gang:
            self.gang.members = pods if all(pod.has_answered for pod in pods) else []
        self.resumer.take_stock(pods)
        self.router.configure(self.world.serving, routed, self.gang)
        self.resumer.review(self.record.lives, self.record.lost_at, time.monotonic())

    def accept(self, client, returning):
        def on_call(origin, frame):
            (self.resumer.resume if "resume" in frame[5] else self.router.submit)(origin, frame)

        def take_note(topic, _):
            if topic == "receipt":
                origin.take_receipt()
            else:
                origin.returning = False
                self.wake()

        origin = Origin(self.origins, on_call, client.name)
        origin.returning, origin.on_note = returning, take_note
        self.channels.append(channel := self.world.channel(origin))
        self.world.link(client.channel, channel)


class ModelClient:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.caller = Caller()
        self.caller.on_note = self.take_note
        self.channel = world.channel(self.caller)
        self.gateway, self.stamp, self.away = None, 0, False
        self.sent = {}  # by request: its options and arguments

    def wants(self, gateway):
        return self.gateway is not gateway and not self.away

    def connect(self, gateway):
        self.channel.detach()
        self.channel.start_over()
        gateway.accept(self, returning=self.gateway is not None)
        for number, request in list(self.caller.calls.items()):
            options, arguments = self.sent[request]
            if request.ended:
                self.caller.deliver([ERROR, number, False, b""])
            else:
                request.start(
                    "service", "", "", request.resuming(options, self.stamp), arguments, INLINE_LIMIT
                )
        self.caller.note("resumed", None)
        self.gateway, self.stamp = gateway, gateway.origins.stamp

    def take_note(self, topic, data):
        if topic == "receipt":
            self.caller.note("receipt", None)
        elif topic == "stamp":
            self.stamp = data

    def start(self, key, *, items, size, lines, padding, options):
        request = Request(self.caller, asyncio.get_running_loop().create_future())
        self.sent[request] = options, plain.pack([key, items, size, lines, bytes(padding)])
        request.start("service", "", "", *self.sent[request], INLINE_LIMIT)
        return request

    async def read(self, request):
        """Gives each lane's values and each source's lines, or the call's error."""
        values, lines = collections.defaultdict(list), collections.defaultdict(list)
        request.on_log = lambda source, text: source and lines[source].append(text)
        try:
            if (answer := await request.answer) is not None:
                values[None].append(whole(answer))
            with contextlib.suppress(StopAsyncIteration):
                while answer is None:
                    await self.world.pause()
                    if request.has_lanes:
                        lane, _, payload = await request.next_in_lane()
                    else:
                        lane, payload = None, await anext(request)
                    values[lane].append(whole(payload))
        except Failed as failed:
            return failed.exception()
        return values, lines
