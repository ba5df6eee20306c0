"""A deployed Subject, the proxies around it, and the faults that each backend allows."""

import asyncio
import contextlib
import itertools
import os
import re
import secrets
import signal

import httpx
import psutil

import aiokt as kt
from aiokt._client.client import default_client
from support.faults import subject
from support.faults.cluster_pods import delete_pod, kill_cluster_gateway, stop_cluster_gateway
from support.faults.copies import copy_of
from support.faults.machine import Machine
from support.faults.proxy import Proxy, client_behind
from support.faults.workload import HANG, RANKS, REPLICAS


class Stage:
    """Faults that `harmless` names may delay a call but never fail it."""

    harmless = (
        *("cut", "stall", "delay", "freeze_worker", "redeploy"),
        *("kill_gateway", "stop_gateway", "kill_gateway_in_deploy", "kill_gateway_twice"),
    )
    deadly = ("kill_worker", "kill_pod", "replace_pods")

    def __init__(self, random):
        self.random = random
        self.name = f"subject-{secrets.token_hex(2)}"
        self.volume = kt.Volume(self.name, size="100Mi")
        self.gang = None
        self._versions = itertools.count()
        self._shape = 0
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        async with self._stack as stack:
            self._target = stack.enter_context(copy_of(subject)).Subject
            self.front = await stack.enter_async_context(Proxy())
            self.client = await stack.enter_async_context(client_behind(self.front))
            stack.push_async_callback(self._clear)
            self.subject = await self.redeploy()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def deploy_gang(self):
        """Its ranks take SPMD calls, and call the subject from inside them."""
        compute = kt.Compute(cpus="10m", volumes=[self.volume]).distribute("spmd", workers=RANKS)
        self.gang = await kt.cls(self._target, name=f"{self.name}-gang").to_async(
            compute, init_args={"volume": self.name, "version": 0}, client=self.client, stream_logs=False
        )

    async def _clear(self):
        for name in self.name, f"{self.name}-gang":
            with contextlib.suppress(kt.ServiceNotFound):
                await default_client().teardown(name)
        await self.volume.delete_async()

    async def settled(self):
        """The status, once every replica serves and nothing is left to do."""
        status = None
        try:
            async with asyncio.timeout(HANG):
                while True:
                    with contextlib.suppress(kt.TransientError):
                        status = await self.client.status(self.name)
                        states = [replica.state for replica in status.replicas]
                        if status.state == "ready" and states == ["ready"] * REPLICAS:
                            return status
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise AssertionError(f"the service did not recover: {status}") from None

    async def holdings(self):
        """What must not grow, by name."""
        statuses = await self.settled(), await self.client.status(self.gang.service_name)
        return {
            "calls queued": sum(status.queued for status in statuses),
            "calls in flight": sum(replica.in_flight for status in statuses for replica in status.replicas),
            "tasks in workers": sum((await self.subject.holdings.broadcast()).values()),
            "tasks in ranks": sum(await self.gang.holdings()),
            "calls in the client": len((await self.client._session()).caller.calls),
            "tasks in the client": sum(
                "Proxy" not in task.get_coro().__qualname__ for task in asyncio.all_tasks()
            ),
        }

    async def baseline(self):
        """The holdings, once nothing is in use and they have stopped changing."""
        seen, in_use = [], None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HANG):  # a sender keeps its shared memory for two seconds
                while in_use != {} or seen[-4:] != seen[-1:] * 4:
                    seen.append(await self.holdings())
                    in_use = {k: n for k, n in seen[-1].items() if n and k.startswith(("calls", "shared"))}
                    await asyncio.sleep(0.1)
                return seen[-1]
        raise AssertionError(f"the holdings did not settle: {seen[-4:]}")

    def memory(self):
        return {}

    def _proxy(self):
        return self.front

    def _moment(self):
        return self.random.uniform(0.1, 0.6)

    async def cut(self):
        await self._cut(self.front)

    async def _cut(self, proxy):
        with proxy.stalled():  # so that messages are on their way
            await asyncio.sleep(0.05)
            proxy.cut()

    async def stall(self):
        with self._proxy().stalled():
            await asyncio.sleep(self._moment())

    async def delay(self):
        with self._proxy().delayed(0.03):
            await asyncio.sleep(self._moment())

    async def freeze_worker(self):
        await self.subject.freeze(self._moment())

    async def kill_worker(self):
        with contextlib.suppress(kt.TransientError):
            await self.subject.die()

    async def redeploy(self):
        compute = kt.Compute(
            cpus="10m", replicas=REPLICAS, volumes=[self.volume], env_vars={"SHAPE": str(self._shape)}
        )
        arguments = {"volume": self.name, "version": next(self._versions)}
        return await kt.cls(self._target, name=self.name).to_async(
            compute, init_args=arguments, client=self.client, stream_logs=False
        )

    async def replace_pods(self):
        self._shape += 1
        await self.redeploy()

    async def kill_gateway_in_deploy(self):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.random.choice([self.redeploy, self.replace_pods])())
            await asyncio.sleep(self._moment() / 2)
            await self.kill_gateway()

    async def kill_gateway_twice(self):
        """The second kill comes as the client brings its calls back."""
        session = await self.client._session()
        epoch = session.welcome["epoch"]
        first = asyncio.create_task(self.kill_gateway())
        while session.welcome["epoch"] == epoch:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        await asyncio.sleep(self._moment() / 50)
        with self.front.stalled():
            await first
            await self.kill_gateway()


class LocalStage(Stage):
    """It signals only the processes that its own scratch home has on record."""

    harmless = (*Stage.harmless, "cut_pod_link", "freeze_pod", "freeze_gateway")

    def __init__(self, random):
        super().__init__(random)
        self._machine = Machine()
        self._stack.push_async_exit(self._machine)
        self.home = self._machine.home

    def _pods(self):
        return self._machine.pods(self.name)

    def pod_links(self):
        return self._machine.links(self.name)

    def _proxy(self):
        return self.random.choice([self.front, *self.pod_links()])

    async def cut_pod_link(self):
        if not self.pod_links():  # the pods are new, and get their proxies between two gateways
            await self.kill_gateway()
            await self.settled()
        await self._cut(self.random.choice(self.pod_links()))

    async def freeze_pod(self):
        await self._freeze(self.random.choice(list(self._pods())))

    async def freeze_gateway(self):
        await self._freeze(self.home.gateway().process)

    async def _freeze(self, process):
        process.signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(self._moment())
        finally:
            process.signal(signal.SIGCONT)

    async def kill_pod(self):
        await asyncio.to_thread(self.random.choice(list(self._pods())).kill)

    async def kill_gateway(self):
        await self._restart(signal.SIGKILL)

    async def stop_gateway(self):
        await self._restart(signal.SIGTERM)

    async def _restart(self, number):
        await self._machine.replace_gateway(number)

    def processes(self):
        """The gateway, the pod servers, and all that they started, orphans included."""
        root = os.path.realpath(self.home.root)
        return [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(root)]

    async def _server_tasks(self):
        """Pods are asked directly: through a proxy, the question would count as a connection."""
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=HANG) as http:
            pods = [await http.get(f"{url}/health") for url in self._machine.pod_urls()]
            url, token = self.home.gateway().url, self.home.owner_token()
            metrics = await http.get(f"{url}/metrics", headers={"X-Aiokt-Token": token})
        return {
            "tasks in the gateway": float(re.search(r"\naiokt_gateway_tasks (.+)", metrics.text)[1]),
            "tasks in pod servers": sum(int(reply.headers["X-Aiokt-Tasks"]) for reply in pods),
        }

    async def holdings(self):
        held = await super().holdings()
        gateway, ours = psutil.Process(self.home.gateway().pid), self.processes()
        proxied = self._machine.descriptors
        held |= await self._server_tasks() | {
            "processes": len(ours),
            "descriptors in the client": psutil.Process().num_fds() - proxied,
            "descriptors in the gateway": gateway.num_fds(),
            "descriptors in pods": sum(process.num_fds() for process in ours if process != gateway),
        }
        if psutil.LINUX:
            held["shared memory"] = sum(map(_memory_files, [psutil.Process(), *ours]))
        return held

    def memory(self):
        gateway = psutil.Process(self.home.gateway().pid)
        pods = sum(process.memory_info().rss for process in self.processes() if process != gateway)
        return {"gateway": gateway.memory_info().rss >> 20, "pods": pods >> 20}


def _memory_files(process):
    with open(f"/proc/{process.pid}/maps") as maps, os.scandir(f"/proc/{process.pid}/fd") as descriptors:
        return sum("memfd:" in name for name in [*maps, *map(os.path.realpath, descriptors)])


class ClusterStage(Stage):
    def __init__(self, random, installation):
        super().__init__(random)
        self._installation = installation

    async def kill_pod(self):
        replica = self.random.choice((await self.settled()).replicas)
        await asyncio.to_thread(delete_pod, self._installation, self._installation.namespace, replica.name, 1)

    async def kill_gateway(self):
        await asyncio.to_thread(kill_cluster_gateway, self._installation)

    async def stop_gateway(self):
        await asyncio.to_thread(stop_cluster_gateway, self._installation)
