"""The faults of an installation with several gateways, and work that also goes over plain HTTP."""

import array
import asyncio
import collections
import contextlib
import itertools
import time
from pathlib import Path

import httpx

import aiokt as kt
from aiokt._cluster.api import Refused, path_to
from aiokt._cluster.rollout import is_ready
from aiokt.wire.schema.cluster import GATEWAY_NAME
from aiokt.wire.schema.shards import shard_of
from support.faults import overseer
from support.faults.stage import ClusterStage
from support.faults.subject import answer_to
from support.faults.workload import HANG, Workload
from support.kube import edit, until

GATEWAYS = 3
_BULK = 5000


def gateway_pods(installation):
    pods = installation.api.items(
        "Pod", installation.install_namespace, labelSelector="aiokt.dev/kind=gateway"
    )
    return {pod["metadata"]["name"]: pod for pod in pods}


async def balanced(installation, client, gone=()):
    """The owner of each shard, once all the gateways are ready and have equal shares."""

    async def owners():
        with contextlib.suppress(kt.TransientError):
            report = await client._operate("gateways", {})
            shares = collections.Counter(report["owners"])
            if len(shares) == GATEWAYS and max(shares.values()) - min(shares.values()) <= 1:
                pods = await asyncio.to_thread(gateway_pods, installation)
                is_whole = pods.keys() == shares.keys() and all(map(is_ready, pods.values()))
                return (
                    is_whole and pods.keys().isdisjoint(gone) and not report["database"] and report["owners"]
                )

    return await until(owners, 2 * HANG)


class SeveralStage(ClusterStage):
    """Only `upgrade` and `evict` can come before `oversee`. Each fault ends with equal shares."""

    one_of_each = (
        *("oversee", "evict", "database_away", "bucket_away", "api_server_away"),
        *("kill_gateway", "kill_another", "freeze_owner", "cut_owner_off", "kill_gateway_in_deploy"),
    )
    # For long runs, in which the quick ones come up more often.
    harmless = (
        *("redeploy", *one_of_each[1:]),
        *6 * ("kill_gateway", "kill_another"),
        *25 * ("cut", "stall", "delay", "freeze_worker", "pause_gateway", "cut_database", "cut_api_server"),
    )
    deadly = (*10 * ("kill_worker",), "kill_pod", "replace_pods")

    def __init__(self, random, installation):
        super().__init__(random, installation)
        self.outage = 2.0  # seconds
        self.losses_begun = self.losses_ended = 0

    async def owner(self):
        owners = await balanced(self._installation, self.client)
        return owners[shard_of(self._installation.namespace, self.name)]

    async def order(self, gateway, order):
        pod = path_to("Pod", self._installation.install_namespace, f"{gateway}:{overseer.PORT}")
        await asyncio.to_thread(self._installation.api.request, "GET", f"{pod}/proxy/{order}")

    async def _any_gateway(self, but=None):
        pods = await asyncio.to_thread(gateway_pods, self._installation)
        return self.random.choice(sorted(pods.keys() - {but}))

    async def _replacing_all(self, change):
        before = await asyncio.to_thread(gateway_pods, self._installation)
        await asyncio.to_thread(change)
        await balanced(self._installation, self.client, gone=before)

    def _overseen(self):
        place = "Deployment", self._installation.install_namespace, GATEWAY_NAME
        [container] = self._installation.api.find(path_to(*place))["spec"]["template"]["spec"]["containers"]
        command = ["python", "-c", Path(overseer.__file__).read_text(), *container["command"]]
        spec = {"containers": [{"name": container["name"], "command": command}]}
        edit(self._installation, *place, {"spec": {"template": {"spec": spec}}})

    async def oversee(self):
        """A rolling restart, after which the gateways take orders."""
        await self._replacing_all(self._overseen)

    async def upgrade(self):
        """Before `oversee`, which it would undo."""
        await self._replacing_all(lambda: self._installation.kt("install", "--gateway-memory", "300Mi"))

    async def evict(self):
        name, home = await self.owner(), self._installation.install_namespace
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}

        def is_allowed():  # the disruption budget may not have heard yet that all are ready
            with contextlib.suppress(kt.GatewayUnavailable, Refused):
                return self._installation.api.request(
                    "POST", f"{path_to('Pod', home, name)}/eviction", eviction
                )

        await until(lambda: asyncio.to_thread(is_allowed))
        await balanced(self._installation, self.client, gone=[name])

    @contextlib.asynccontextmanager
    async def _losing(self):
        self.losses_begun += 1
        yield
        await balanced(self._installation, self.client)
        self.losses_ended += 1

    @contextlib.asynccontextmanager
    async def _until_taken_over(self):
        """Gives the owner. Afterwards, waits until this client has been welcomed by another."""
        name, session = await self.owner(), await self.client._session(service=self.name)
        epoch = session.welcome["epoch"]
        yield name
        await until(lambda: session.welcome["epoch"] != epoch, HANG)

    async def kill_gateway(self):
        async with self._losing(), self._until_taken_over() as owner:
            await self.order(owner, "SIGKILL")

    async def kill_another(self):
        """It may be the one that relays this client's connections, or the gang's owner."""
        async with self._losing():
            name = await self._any_gateway(but=await self.owner())
            shard = (await balanced(self._installation, self.client)).index(name)
            epoch = await until(lambda: self._epoch_of(shard), HANG)
            await self.order(name, "SIGKILL")

            async def has_moved():  # it may be back under the same name before anyone has looked
                return await self._epoch_of(shard) not in (None, epoch)

            await until(has_moved, HANG)

    async def _epoch_of(self, shard):
        names = (f"s{number}" for number in itertools.count())
        service = next(name for name in names if shard_of(self._installation.namespace, name) == shard)
        with contextlib.suppress(kt.TransientError):
            async with kt.AsyncClient() as client:
                return (await client._session(service=service)).welcome["epoch"]

    async def freeze_owner(self):
        async with self._losing():
            async with self._until_taken_over() as owner:
                await self.order(owner, "SIGSTOP")
            await asyncio.sleep(self._moment())  # so that what it holds has run elsewhere
            await self.order(owner, "SIGCONT")

    async def cut_owner_off(self):
        """It goes on serving for as long as it can, and may or may not hear from the API server."""
        servers = self.random.choice(["database", "database/api"])
        async with self._losing():
            async with self._until_taken_over() as owner:
                await self.order(owner, f"silence/{servers}")
            await self.order(owner, f"restore/{servers}")

    async def pause_gateway(self):
        await self.order(name := await self._any_gateway(), "SIGSTOP")
        await asyncio.sleep(self._moment())
        await self.order(name, "SIGCONT")

    async def _cut_from(self, server):
        await self.order(name := await self._any_gateway(), f"refuse/{server}")
        await self.order(name, f"restore/{server}")

    async def cut_database(self):
        await self._cut_from("database")

    async def cut_api_server(self):
        await self._cut_from("api")

    @contextlib.asynccontextmanager
    async def without(self, server, how=None):
        names = await asyncio.to_thread(gateway_pods, self._installation)
        how = how or self.random.choice(["refuse", "silence"])
        await asyncio.gather(*(self.order(name, f"{how}/{server}") for name in names))
        try:
            yield
        finally:
            await asyncio.gather(*(self.order(name, f"restore/{server}") for name in names))

    async def _away(self, server):
        before = await balanced(self._installation, self.client)
        async with self.without(server):
            await asyncio.sleep(self.outage)
        assert await balanced(self._installation, self.client) == before

    async def database_away(self):
        await self._away("database")

    async def bucket_away(self):
        await self._away("bucket")

    async def api_server_away(self):
        await self._away("api")


class SeveralWorkload(Workload):
    def __init__(self, stage, http, random):
        super().__init__(stage.subject, stage.gang, random)
        self.failed_requests = collections.Counter()  # plain HTTP, while a gateway was being lost
        self.refusals = 0  # of what needs PostgreSQL
        self.has_bulk = False  # whether it also makes calls as fast as it can
        self._stage, self._http = stage, http
        self._longest = collections.Counter()
        self._counted = bytearray()  # by number: 1 if that call gave its result

    def _kinds(self):
        return [*super()._kinds(), self._quick, self._request, *[self._bulk] * self.has_bulk]

    async def show_longest_waits(self):
        """Since the last time. Two more answers of each kind show that the calls which waited have ended."""
        enough = {kind: self.ended[kind] + 2 for kind in ("quick", "http")}
        await until(lambda: all(self.ended[kind] >= count for kind, count in enough.items()), HANG)
        print("longest waits:", ", ".join(f"{way} {seconds:.2f} s" for way, seconds in self._longest.items()))
        self._longest.clear()

    @contextlib.contextmanager
    def _timed(self, way):
        began = time.monotonic()
        yield
        self._longest[way] = max(self._longest[way], time.monotonic() - began)

    async def _quick(self):
        with self._timed("Python"), self._attempt("quick") as key:
            assert await self.subject.call(key) == answer_to(key)
        await asyncio.sleep(0.02)

    async def _request(self):
        key, losses_ended = self._key("http"), self._stage.losses_ended
        with self._timed("HTTP"):
            try:
                reply = await self._http.post("/Subject/call", json={"args": [key, 0.01]})
                failure = None if reply.is_success else f"{reply.status_code} {reply.text}"
            except httpx.TransportError as error:
                failure = repr(error)
        if failure is None:
            assert reply.json() == answer_to(key)
            self._end(key)
        elif self._stage.losses_begun > losses_ended:
            self.failed_requests[failure[:3]] += 1
            self._allowed_runs[key] = 0, 1
        else:
            self._end(key, kt.CallLost(failure))
        await asyncio.sleep(0.02)

    async def _bulk(self):
        numbers = range(len(self._counted), len(self._counted) + _BULK)
        self._counted += bytes(_BULK)
        results = await self.subject.count.map(numbers, return_exceptions=True)
        for number, result in zip(numbers, results, strict=True):
            if isinstance(result, kt.TransientError):
                self.errors[type(result).__name__] += 1
                self.first_error = self.first_error or f"#{number}: {result!r}"
            else:
                assert result == -number
                self._counted[number] = 1
        self.ended["bulk"] += _BULK

    async def _ask(self, about_job):
        while True:
            try:
                return await about_job()
            except kt.Error as error:
                if "cannot use PostgreSQL" not in str(error):
                    raise
            self.refusals += 1
            await asyncio.sleep(0.1)

    async def _runs(self):
        runs, counts = collections.Counter(), array.array("B", bytes(len(self._counted)))
        async for keys in self.subject.runs():
            runs.update(key for key in keys if key[0] != "#")
            for number in (int(key[1:]) for key in keys if key[0] == "#"):
                counts[number] += 1
        wrong = [
            n for n, (ran, gave) in enumerate(zip(counts, self._counted, strict=True)) if not gave <= ran <= 1
        ]
        assert not wrong, {f"#{number}": f"ran {counts[number]} times" for number in wrong[:10]}
        return runs
