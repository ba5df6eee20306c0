"""A service with batched and multiplexed methods."""

from dataclasses import dataclass

import aiokt as kt


@dataclass
class Point:
    x: int


class Models:
    def __init__(self):
        self.loaded = []

    @kt.batched(max_size=8, max_wait=3600)
    def eights(self, xs: list[int]):
        return [ValueError(f"bad {x}") if x < 0 else (x, len(xs)) for x in xs]

    @kt.batched(max_wait=0)
    async def too_few(self, xs):
        return xs[1:]

    @kt.batched(max_wait=0)
    async def shift(self, points: "list[Point]"):
        return [point.x + 1 for point in points]

    @kt.multiplexed(max_models=4)
    async def _load(self, model_id):
        self.loaded.append(model_id)
        return model_id.upper()

    async def predict(self):
        return await self._load(kt.context().model_id), kt.context().replica

    def loads(self):
        return self.loaded


@kt.batched(max_size=4, max_wait=3600)
def totals(xs):
    return [sum(xs)] * len(xs)
