"""One service: its state, joined to the parts that look after it and to the backend's reports."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from aiokt.wire.errors import (
    PodTerminatedError,
    ServiceHealthError,
    ServiceNotFound,
    ServiceTimeoutError,
)
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.schema.loading import ReplayedCall
from aiokt_gateway.backends.base import Backend, ReplicaInfo
from aiokt_gateway.control.connection import PodGreeting
from aiokt_gateway.control.deploys import DeployLifecycle
from aiokt_gateway.control.fleet import Fleet
from aiokt_gateway.control.gang.coordinator import GangCoordinator
from aiokt_gateway.control.loader import Loader
from aiokt_gateway.control.lost_files import LostFiles
from aiokt_gateway.control.provisioner import BackendRefusal, Provisioner
from aiokt_gateway.control.reach import Reach
from aiokt_gateway.control.reconciler import Reconciler
from aiokt_gateway.control.records import Record, Revision
from aiokt_gateway.control.replays import Replays
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.route_table import granted_routes
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.control.state import ServiceState
from aiokt_gateway.control.waits import WaitBoard
from aiokt_gateway.routing.stats import ApiKeyStats
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.logs import LogStore
from aiokt_gateway.store.objects.base import Blobs
from aiokt_gateway.tasks import BackgroundTask, Tasks


class Service(ServiceState):
    def __init__(
        self,
        key: ServiceKey,
        record: Record,
        backend: Backend,
        blobs: Blobs,
        replayed: Blobs,
        logs: LogStore,
        shard: Shard,
        peers: set[Reach],
        settings: GatewaySettings,
        tasks: Tasks,
        *,
        stored: bool,
    ) -> None:
        super().__init__(key, record, shard.origins, logs)
        self._greeting = PodGreeting(
            record.credential, shard.epoch, settings.resume_window, settings.session_linger, shard.on_fenced
        )
        self._backend = backend
        self._peers = peers
        self._on_pod_request = partial(shard.on_pod_request, self)
        self.released = False  # by the owner of an ephemeral service
        self.has_delayed_jobs = self.has_schedules = stored  # until the store says otherwise
        self.api_keys: defaultdict[str, ApiKeyStats] = defaultdict(ApiKeyStats)  # by name
        self.restarts = 0  # of replicas that are gone, so that the total never falls
        self._tasks = tasks = tasks.child()
        self._lost: Exception | None = None
        self.waits = WaitBoard(self)
        self.gangs = GangCoordinator(self.router, self.log_buffer, tasks, self.wake)
        self.files = LostFiles(self, blobs, suspect=stored)
        self.replays = Replays(self, replayed, tasks)
        loader = Loader(backend, blobs, key, record.credential)
        self.fleet = Fleet(
            self, self.gangs, loader, self.files, self.replays, has_spot_nodes=backend.has_spot_nodes
        )
        self.deploys = DeployLifecycle(self, self.fleet, self.gangs)
        self.on_stored: Callable[[Record | None], None] = ignore
        self._provisioner = Provisioner(backend, key, record if stored else None, self._stored, self._refused)
        self.reconciler = Reconciler(self, self.fleet, self.gangs, self.deploys, self._provisioner)
        self._provisioning = tasks.keep_running(f"the provisioner of {key}", self._provisioner.run)
        tasks.keep_running(f"the reconciler of {key}", self.reconciler.run)
        tasks.keep_running(f"the search for lost files of {key}", self.files.run)
        self._recalling: BackgroundTask | None = None
        if record.revisions:  # it is adopted or restored
            self._recalling = tasks.start(f"recalling the logs of {key}", self.log_buffer.recall)
        self.router.on_starved = self.wake

    @property
    def saved(self) -> bool:
        return self._provisioner.stored is self.record

    @property
    def was_stored(self) -> bool:
        return self._provisioner.stored is not None

    def has_stored(self, revision: Revision) -> bool:
        stored = self._provisioner.stored
        return stored is not None and stored.revision(revision.number) is not None

    @property
    def routes(self) -> tuple[str, ...]:
        return granted_routes(self._backend.hosts(), self.key.namespace, self.spec.serving.routes)

    @property
    def cluster_url(self) -> str | None:
        return self._backend.cluster_url(self.key)

    @property
    def refusal(self) -> BackendRefusal | None:
        return self._provisioner.refusal_for(self.serving.group) if self.serving else None

    @property
    def deploying(self) -> bool:
        return self.deploys.pending is not None

    @property
    def unwanted(self) -> bool:
        """Ephemeral and released, with no deploy under way that would make it last."""
        deploy = self.deploys.pending
        return self.released and self.record.ephemeral and not (deploy and deploy.lasting)

    def check_attended(self) -> None:
        """Raise if it is the gateway that is going, so that no one takes that for the service's end."""
        if self._lost is not None:
            raise self._lost.with_traceback(None)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.check_attended()
            if self.stopping:
                raise ServiceNotFound(f"{self.key.name} was torn down meanwhile")
            await self.changed.wait()

    async def adopted(self) -> None:
        """Wait the moment in which a new gateway has yet to hear the replicas' states and lines."""
        if self._recalling is not None:
            await self._recalling.wait()
        while self.reconciler.is_adopting and not self.stopping:
            await self.changed.wait()

    def require_state(self, feature: str) -> None:
        """Raise unless its workers can be told apart and kept up to date."""
        name = self.key.name
        if self.spec.distribution:
            raise ValueError(f"{feature} is for replicas, but {name} is distributed")
        for replica in self.replicas.values():
            if not (replica.leaving or replica.info.terminating):
                self.check_is_recent(replica, feature)

    async def replay(self, method: str, call: ReplayedCall | None) -> None:
        """Have later workers run `call`, or nothing. Returns once no worker takes calls without it."""
        if call not in self.record.replays:
            others = (each for each in self.record.replays if each.method != method)
            self.record = replace(self.record, replays=(*others, *filter(None, [call])))
        self.wake()

        def is_done() -> bool:
            able = (replica for replica in self.replicas.values() if replica.destination.slots)
            return self.saved and all(map(self.replays.has_told, able))

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.spec.launch_timeout):
                await self.until(
                    lambda: is_done() or (self.refusal is not None and self.refusal.group is None)
                )
        if not is_done():
            raise ServiceTimeoutError(f"{self.key.name} could not keep the value to replay: {self.cause}")
        self.replays.collect_soon(time.monotonic())
        for replica in self.replicas.values() if call else ():
            if replica.replay_failure and replica.has_served:
                raise ServiceHealthError(f"{replica.name} takes no calls, since {replica.replay_failure}")

    async def aclose(self, why: Exception, *, lost: Exception | None = None) -> None:
        """Stop looking after the service. Its replicas and its stored record stay as they are.

        With `lost` the service lives on, and that ends what has begun: calls, watches and log tails.
        """
        self.stopping, self._lost = True, lost
        if self.deploys.pending is not None:
            self.deploys.pending.end(why)
        self.router.configure(self.spec.serving, (), None)
        self.router.fail_waiting(why)
        self.resumer.close(why)
        for replica in self.replicas.values():
            replica.close(lost or why)
        if lost is None:
            self.log_buffer.event("torn down")
        self.log_buffer.close()
        self.announce()
        self._provisioner.stop()
        await self._provisioning.wait()
        await self._tasks.aclose()

    # What the backend reports

    def replica_changed(self, info: ReplicaInfo) -> None:
        known = self.replicas.get(info.name)
        if known is not None and known.info.incarnation == info.incarnation:
            known.update(info)
            return
        restarts = known.restarts + known.was_lost if known else 0
        if known is not None:
            self._lose(known, info.ended or PodTerminatedError(info.name, "Restarted"))
        on_record = known is None and any(life.startswith(f"{info.name}/") for life in self.record.lives)
        self.replicas[info.name] = fresh = Replica(
            info,
            self._greeting,
            self._peers,
            self.log_buffer,
            self._tasks,
            self._stirred,
            may_hold_calls=on_record,
        )
        fresh.on_request = partial(self._on_pod_request, fresh)
        fresh.has_served = known is not None and known.has_served
        if known is not None:  # a restarted container is counted by the backend, and a new pod is not
            workers = known.earlier_restarts + known.worker_restarts
            fresh.earlier_restarts = max(restarts - info.restarts, workers if info.restarts else 0)
        self._provisioner.pod_made(info.group)
        self.wake()

    def replica_removed(self, info: ReplicaInfo) -> None:
        if known := self.replicas.pop(info.name, None):
            self.restarts += known.restarts + known.was_lost
            if not known.leaving:
                self._provisioner.doubt(info.group)
            self._lose(known, info.ended or PodTerminatedError(info.name, "Deleted"))

    def pods_refused(self, group: str, error: Exception) -> None:
        self._provisioner.pods_refused(group, error)

    def _stored(self) -> None:
        self.on_stored(self._provisioner.stored)
        self.wake()

    def _refused(self, error: Exception, group: str | None) -> None:
        if self.stopping:  # the next owner may finish the deploy, and this would stay among its events
            return
        self.trouble = str(error)
        self.log_buffer.event(self.trouble)
        self.deploys.refused(error, group, saved=self.saved)

    def doubt(self, groups: Iterable[str]) -> None:
        """They may not be as the gateway left them."""
        for group in groups:
            self._provisioner.doubt(group)
        self.wake()

    def _lose(self, replica: Replica, how: PodTerminatedError) -> None:
        if replica.state is not None and not replica.leaving:
            self.log_buffer.event(str(how))
            if self.deploys.pending is not None:
                self.deploys.pending.pod_lost(replica, how)
        replica.leaving = True
        self.lives.end(replica.destination)
        self._stop_routing_to(replica)
        replica.close(how)

    def _stirred(self, replica: Replica) -> None:
        lost = replica.state is None and replica.destination.in_flight
        if lost or ((replica.routed or replica.destination.slots) and not replica.healthy):
            self._stop_routing_to(replica)
        else:
            self.wake()

    def _stop_routing_to(self, replica: Replica) -> None:
        """Before the next frame is read. A thousand may go at once, so all else waits for the next pass."""
        if replica.info.ordinal is not None and (replica.routed or replica.destination.in_flight):
            self.reconciler.reconcile()  # a gang's calls learn that a member left before they fail with it
        else:
            replica.routed = False
            self.router.pass_over(replica.destination)
            self.wake()
