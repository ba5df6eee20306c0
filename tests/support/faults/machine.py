"""The local gateway and pods of the configured home, and proxies between them."""

import asyncio
import contextlib
import signal

import aiokt as kt
from aiokt._client.client import default_client
from aiokt.wire.host.home import POD_RECORD, LocalHome, write_document
from aiokt.wire.host.processes import Process
from support.faults.proxy import Proxy


class Machine:
    """It signals only the processes that its own scratch home has on record."""

    def __init__(self):
        self.home = LocalHome(kt.config.home)
        self._links = {}  # by the pod's process
        self._stack = contextlib.AsyncExitStack()

    @classmethod
    @contextlib.asynccontextmanager
    async def scratch(cls):
        """With a home of its own. The proxies stay until its gateway has stopped the pods."""
        async with contextlib.AsyncExitStack() as proxies, kt.testing.gateway():
            yield await proxies.enter_async_context(cls())

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def descriptors(self):
        return sum(proxy.descriptors for proxy in self._links.values())

    def pods(self, service=None):
        """Each live pod server's process, with its directory and record, in order of name."""
        records = [(path, r) for path, r in self.home.pod_records().items() if r]
        pods = {Process(r["pid"], r["birth"]): (path, r) for path, r in records}
        return {
            pod: found
            for pod, found in pods.items()
            if service in (None, found[1]["service"]) and pod.alive()
        }

    def links(self, service):
        return [self._links[pod] for pod in self.pods(service) if pod in self._links]

    def pod_urls(self, service=None):
        """These go round the proxies."""
        return [
            f"http://{it['address']}:{self._links[pod].upstream if pod in self._links else it['port']}"
            for pod, (_, it) in self.pods(service).items()
        ]

    async def until_logged(self, text):
        while text not in self.home.log.read_text():  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    @contextlib.asynccontextmanager
    async def no_start(self):
        """No client can start a gateway, or locate one, until the block is left."""
        with contextlib.ExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, self.home.lock("start"))
            yield

    @contextlib.asynccontextmanager
    async def outage(self, number=signal.SIGKILL):
        async with self.no_start():
            gateway = self.home.gateway().process
            gateway.signal(number)
            await gateway.exited()
            await self._put_proxies_before_pods()
            yield

    async def replace_gateway(self, number=signal.SIGKILL):
        async with self.outage(number):
            pass
        await default_client()._locator.locate("default")

    async def _put_proxies_before_pods(self):
        """The next gateway dials each pod at the port in its record, so that becomes a proxy's."""
        for pod, (directory, record) in self.pods().items():
            if pod not in self._links:
                proxy = await self._stack.enter_async_context(Proxy(record["port"], record["address"]))
                self._links[pod] = proxy
                write_document(directory / POD_RECORD, record | {"port": proxy.port})
