"""The workers of one load, and which of them gets a call."""

import asyncio
import zlib

from aiokt.wire.errors import Error, MethodNotFound, SerializationError
from aiokt.wire.fanout import Fanout
from aiokt.wire.frames import Frame, Options
from aiokt.wire.loading import Load
from aiokt.wire.relay import Relay
from aiokt.wire.sides import Callee
from aiokt_pod.launch import Launch
from aiokt_pod.process import WorkerProcess
from aiokt_pod.seat import Seat, Surroundings


class Crew:
    def __init__(self, around: Surroundings, load: Load, launch: Launch) -> None:
        self.load = load
        self.launch = launch
        self.seats = [
            Seat(around, launch.python, each, load.spec.launch_timeout) for each in launch.assignments
        ]
        self._codecs = set(load.spec.allowed_serialization)
        if "pickle" in self._codecs:
            self._codecs.add("pickle+json")

    async def start(self) -> None:
        """Start fresh workers in place of any there are. Raises the first failure."""
        starting = {seat.start() for seat in self.seats}
        while starting:
            done, starting = await asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED)
            for error in filter(None, (each.result() for each in done)):
                raise error

    async def halt(self) -> None:
        await asyncio.gather(*(seat.halt() for seat in self.seats))

    async def stop(self) -> None:
        await asyncio.gather(*(seat.stop(self.load.spec.serving.drain_timeout) for seat in self.seats))

    def refusal(self, options: Options) -> Error | None:
        """Why this service would never run a call with these options."""
        codec = options.get("codec", "msgpack")
        if codec not in self._codecs and not options.get("asgi"):
            return SerializationError(
                f"Serialization format {codec.removesuffix('+json')!r} not allowed. The service accepts "
                f"{list(self.load.spec.allowed_serialization)}; see Compute(allowed_serialization=...)",
                status_code=400,
            )
        if "route" in options and options["route"] != (name := self.load.spec.code.target.name):
            return MethodNotFound(f"The service has no callable {options['route']!r}; it runs {name!r}")
        return None

    def forward(self, upstream: Callee, frame: Frame) -> bool:
        """Pass a call on. False if no worker can take it now."""
        options = frame[5]
        if "lanes" in options:
            return self._fan_out(upstream, frame)
        worker = self._choose(options)
        if worker is not None:
            Relay(upstream, frame).forward(worker)
        return worker is not None

    def _choose(self, options: Options) -> WorkerProcess | None:
        seats = self.seats
        if len(seats) == 1:
            return seats[0].worker if seats[0].cause is None else None
        if "affinity" in options:
            favourite = seats[zlib.crc32(options["affinity"].encode(errors="replace")) % len(seats)]
            if favourite.cause is None:
                return favourite.worker
        able = [seat for seat in seats if seat.cause is None]
        if "model_id" in options:
            able = [seat for seat in able if options["model_id"] in seat.models] or able
        return min((seat.worker for seat in able if seat.worker), key=lambda w: len(w.calls), default=None)

    def _fan_out(self, upstream: Callee, frame: Frame) -> bool:
        # A busy or unhealthy worker gets it too, since the other pods of its gang have started on it.
        workers = [seat.worker for seat in self.seats if seat.worker]
        if len(workers) < len(self.seats):
            return False
        fanout, options = Fanout(upstream, frame), frame[5]
        for lane, worker in enumerate(workers, options["lanes"]):
            fanout.add(worker, range(lane, lane + 1), options)
        return True
