"""Kubernetes alone: no deploy can be quicker than its pod."""

import asyncio

from aiokt._cluster.api import ClusterApi
from aiokt._config import config
from benchmarks.cluster import bare_pod_seconds
from benchmarks.systems import System


class BarePod(System):
    async def start(self) -> None:
        self.api = ClusterApi.configured()
        self.version = self.api.request("GET", "/version")["gitVersion"]

    async def cold_start(self, number: int) -> float:
        return await asyncio.to_thread(bare_pod_seconds, self.api, config.namespace)
