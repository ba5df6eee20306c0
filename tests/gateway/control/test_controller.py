"""The controller in this process, over the real local backend."""

import asyncio
import errno
import itertools
import math
import os
import signal
import time
from dataclasses import replace

import pytest

from aiokt._client.connection.local import stop_gateway
from aiokt.wire.codecs import encode
from aiokt.wire.errors import CallLost, Error, LimitExceeded, ServiceNotFound, ServiceTimeoutError
from aiokt.wire.host.home import LocalHome
from aiokt.wire.host.processes import Process
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt.wire.storage.blobs import BlobStore, digest_of
from aiokt_gateway.backends.local.pods import LocalPod
from aiokt_gateway.control import connection as connections
from aiokt_gateway.control import controller as controllers
from aiokt_gateway.control import replica as replicas
from aiokt_gateway.control.connection import PodConnection
from aiokt_gateway.control.fleet import Fleet
from aiokt_gateway.control.provisioner import Provisioner
from aiokt_gateway.control.records import KEPT_REVISIONS, parse_record
from aiokt_gateway.control.report import status_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.collector import BlobCollector
from support.gateway_here import gateway_here

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "counter")
TARGET = Target("cls", "Counter", module="collections", qualname="Counter")


@pytest.fixture
def home(tmp_path):
    yield LocalHome(tmp_path)
    (tmp_path / "local" / "gateway.json").unlink(missing_ok=True)  # it names this process
    stop_gateway(tmp_path)


@pytest.fixture
async def controller(home):
    async with gateway_here(home) as gateway:
        yield gateway.controller


async def deploy(controller, number, key=KEY):
    """Gives the one blob that this revision needs."""
    blob = encode({"number": number}, "msgpack", inline=True)
    await controller._objects.blobs(key.namespace).write("0" * 32, [[digest_of(blob), 0, blob, True]])
    _, pending, _ = await controller.deploy(key, ServiceSpec(Code(TARGET, init_args=digest_of(blob))), None)
    await pending.done.wait()
    assert pending.error is None
    return digest_of(blob)


async def test_blobs_that_no_kept_revision_needs_are_collected(controller):
    blobs = [await deploy(controller, number) for number in range(KEPT_REVISIONS + 2)]
    collector = BlobCollector(controller._objects, controller.kept, lambda: True)
    await collector.collect_all()
    assert await controller._objects.blobs("default").missing(blobs) == []
    await collector.collect_all(older_than=-1)
    assert await controller._objects.blobs("default").missing(blobs) == blobs[:2]


async def test_a_deploy_with_nothing_to_do_still_restarts_the_inactivity_ttl(controller):
    await deploy(controller, 0)
    service = controller.get(KEY)
    service.router.stats.last_active, before = -math.inf, time.monotonic()
    await service.deploys.rejoin(service.serving, lasting=True).done.wait()
    assert service.router.stats.last_active >= before


async def test_a_new_gateway_collects_blobs_wherever_it_knows_that_no_service_is_left(home):
    settings, digest = GatewaySettings(home.data), digest_of(b"left")
    stores = [BlobStore(settings.blob_directory(namespace)) for namespace in ("closed", "deserted")]
    for store in stores:
        store.write("upload", [[digest, 0, b"left", True]])
        os.utime(store.path(digest), (0, 0))

    (home.services / "closed").mkdir(parents=True)
    (home.services / "closed" / "later").write_text('{"format": 99}')
    async with gateway_here(home) as gateway:
        controller = gateway.controller
        await BlobCollector(controller._objects, controller.kept, lambda: True).collect_all()
    assert [store.path(digest).exists() for store in stores] == [True, False]


@pytest.mark.parametrize("succeeds", [True, False])
async def test_a_released_service_waits_for_the_plain_deploy_that_would_take_it_over(controller, succeeds):
    service, pending, _ = await controller.deploy(KEY, ServiceSpec(Code(TARGET)), None, ephemeral=True)
    await pending.done.wait()
    target = TARGET if succeeds else replace(TARGET, qualname="Missing")
    _, pending, _ = await controller.deploy(KEY, ServiceSpec(Code(target)), None)
    assert not controller.release(service)
    await pending.done.wait()
    if succeeds:
        assert pending.error is None and not controller.release(service)
    else:
        await service.until(lambda: service.stopping)


async def test_a_namespace_holds_only_so_many_services(controller, monkeypatch):
    monkeypatch.setattr(controllers, "SERVICES_PER_NAMESPACE", 1)
    await deploy(controller, 1)
    with pytest.raises(LimitExceeded, match="at most 1 services"):
        await deploy(controller, 1, ServiceKey("default", "another"))
    await deploy(controller, 2)


async def test_a_failed_clean_up_is_reported_and_can_be_purged(controller, home):
    await deploy(controller, 1)
    record = home.services / "default" / "counter"
    record.unlink()
    (record / "in the way").mkdir(parents=True)
    with pytest.raises(Error, match=r"could not be cleaned up.*purge"):
        await controller.teardown(KEY)
    assert controller.get(KEY).stopping
    await controller.teardown(KEY, purge=True)
    with pytest.raises(ServiceNotFound):
        controller.get(KEY)


async def test_a_deploy_whose_outcome_cannot_be_stored_says_so_and_is_stored_later(controller, monkeypatch):
    save = controller._backend.save_record

    async def fill_up_at_promotion(key, data):
        if parse_record(data).serving:
            raise OSError(errno.ENOSPC, "No space left on device")
        await save(key, data)

    with monkeypatch.context() as patch:
        patch.setattr(controller._backend, "save_record", fill_up_at_promotion)
        service, pending, _ = await controller.deploy(KEY, ServiceSpec(Code(TARGET)), None)
        await pending.done.wait()
    assert "is serving, but that could not be stored" in str(pending.error) and "No space" in str(
        pending.error
    )
    await service.until(lambda: service.saved and service.router.destinations)


async def test_a_replica_that_never_finishes_loading_is_given_up_on(controller, monkeypatch):
    await deploy(controller, 1)
    service = controller.get(KEY)
    hasty = replace(service.serving, spec=replace(service.spec, launch_timeout=0.01))
    service.record = replace(service.record, revisions=(hasty,))
    monkeypatch.setattr(controller._backend, "worker_env", lambda *_: asyncio.Event().wait())
    service.scale(2, "a test")
    await service.until(lambda: any(replica.failures for replica in service.replicas.values()))
    (error,) = [error for replica in service.replicas.values() for error in replica.failures.values()]
    assert isinstance(error, ServiceTimeoutError) and "launch_timeout" in str(error)


async def test_failed_loads_of_the_serving_revision_back_off_during_an_update(controller, monkeypatch):
    await deploy(controller, 1)
    service, tries = controller.get(KEY), []

    async def fail_the_old_and_hold_the_new(group, _):
        if group.name != service.serving.group:
            await asyncio.Event().wait()
        tries.append(time.monotonic())
        raise Error("its secret is gone")

    monkeypatch.setattr(controller._backend, "worker_env", fail_the_old_and_hold_the_new)
    service.scale(2, "a test")
    service.deploys.begin(replace(service.spec, replicas=2, pod=replace(service.spec.pod, cpus="0.1")), None)
    await service.until(lambda: len(tries) >= 2)
    assert all(later - earlier >= 0.5 for earlier, later in itertools.pairwise(tries))


@pytest.mark.parametrize("failures", [0, 1])
async def test_a_deploy_does_not_wait_for_a_try_at_the_revision_that_it_mends(
    controller, monkeypatch, failures
):
    await deploy(controller, 1)
    service, tries = controller.get(KEY), []
    broken, worker_env = service.spec, controller._backend.worker_env

    async def fail_and_then_hang(group, replica):
        if group.spec is broken:
            tries.append(replica.name)
            if len(tries) <= failures:
                raise Error("its database is gone")
            await asyncio.Event().wait()
        return await worker_env(group, replica)

    monkeypatch.setattr(controller._backend, "worker_env", fail_and_then_hang)
    service.scale(2, "a test")
    await service.until(lambda: len(tries) > failures)
    pending = service.deploys.begin(replace(broken, replicas=2), None)
    await pending.done.wait()
    assert pending.error is None


async def test_a_group_that_cannot_be_changed_holds_up_no_deploy_of_another(controller, monkeypatch):
    await deploy(controller, 1)
    service, ensure = controller.get(KEY), controller._backend.ensure_group
    old = service.serving.group

    async def refuse_the_old(group, *arguments):
        if group.name == old:
            raise Error("its secret is gone")
        await ensure(group, *arguments)

    monkeypatch.setattr(controller._backend, "ensure_group", refuse_the_old)
    service.scale(2, "a test")
    pending = service.deploys.begin(
        replace(service.spec, replicas=2, pod=replace(service.spec.pod, cpus="0.1")), None
    )
    await pending.done.wait()
    assert pending.error is None and service.serving.group != old


async def test_a_new_gateway_hears_from_its_replicas_before_it_removes_any(controller):
    await deploy(controller, 1)
    old = controller.get(KEY)
    old.scale(2, "a test")
    await old.until(lambda: len(old.router.destinations) == 2)
    await old.aclose(Error("the gateway is stopping"))

    new = controller._add(KEY, replace(old.record, replicas=1), stored=True)
    for replica in old.replicas.values():
        new.replica_changed(replica.info)
    new.reconciler.reconcile()
    assert not any(replica.leaving for replica in new.replicas.values())
    await new.until(lambda: len(new.replicas) == len(new.router.destinations) == 1)


async def test_worker_restarts_still_count_once_the_session_with_their_pod_has_ended(controller):
    await deploy(controller, 1)
    service = controller.get(KEY)
    (replica,) = service.replicas.values()
    replica._take_state(replace(replica.state, restarts=2))
    replica.connection.end_session(Error("unreachable"))
    assert replica.state is None and status_of(service).replicas[0].restarts == 2


async def test_a_frozen_pod_is_replaced(controller, home, monkeypatch):
    await deploy(controller, 1)
    service = controller.get(KEY)
    (frozen,) = service.replicas.values()
    (stored,) = home.pod_records().values()
    pod = Process(stored["pid"], stored["birth"])
    monkeypatch.setattr(connections, "_DIAL_TIMEOUT", 0.1)
    pod.signal(signal.SIGSTOP)
    try:
        frozen.connection._dialer.channel.carrier.abort()  # as its silence would, much later
        await service.until(lambda: "cannot reach it" in (status_of(service).cause or ""))
        assert not frozen.evicting
        monkeypatch.setattr(connections, "_DIAL_TIMEOUT", 10.0)
        monkeypatch.setattr(replicas, "_REACH_TIMEOUT", 0.1)
        await service.until(lambda: any(r.routed and r is not frozen for r in service.replicas.values()))
        assert frozen.info.terminating
    finally:
        pod.signal(signal.SIGKILL)


async def test_a_gateway_that_is_cut_off_from_every_pod_keeps_them_and_their_calls(controller, monkeypatch):
    services = []
    for name in "one", "other":
        await deploy(controller, 1, key := ServiceKey("default", name))
        services.append(controller.get(key))
    pods = [replica for service in services for replica in service.replicas.values()]
    running = [asyncio.create_task(pod.operate("exec", {"command": "echo done"})) for pod in pods]
    monkeypatch.setattr(connections, "LINGER", 0.1)
    monkeypatch.setattr(replicas, "_REACH_TIMEOUT", 0.1)

    async def no_route(*_, **__):
        raise OSError(errno.EHOSTUNREACH, "No route to host")

    with monkeypatch.context() as cut:
        cut.setattr(connections, "dial", no_route)
        for pod in pods:
            pod.connection._dialer.channel.carrier.abort()
        for service, pod in zip(services, pods, strict=True):
            await service.until(lambda pod=pod: pod.connection.reach.excused > 1 or pod.evicting)
    assert [list(answer) for answer in await asyncio.gather(*running)] == [[0, "done\n", ""]] * 2
    assert not any(pod.evicting for pod in pods)


async def test_a_pod_that_gave_up_on_its_gateway_is_not_said_to_have_restarted(controller, monkeypatch):
    await deploy(controller, 1)
    service = controller.get(KEY)
    (pod,) = service.replicas.values()
    monkeypatch.setattr(connections, "_VERDICT_WAIT", 0)
    pod.connection._dialer._session = "one that the pod no longer has"
    pod.connection._dialer.channel.carrier.abort()
    with pytest.raises(CallLost, match="no longer has its session"):
        await pod.operate("exec", {"command": "true"})
    await service.until(lambda: pod.routed)


async def test_the_time_that_a_pod_takes_to_start_is_not_held_against_it(controller):
    await deploy(controller, 1)
    (replica,) = controller.get(KEY).replicas.values()
    running = replica.info
    replica.connection.reach.was_reached, replica.connection.reach.blamed = False, 500.0
    assert replica.is_out_of_reach(launch_timeout=400) and not replica.is_out_of_reach(launch_timeout=600)
    replica.info = replace(running, waiting=ServiceTimeoutError("pulling its image"))
    assert not replica.is_out_of_reach(launch_timeout=400)
    replica.update(running)
    assert not replica.is_out_of_reach(launch_timeout=400)


def crash_first(monkeypatch, owner, name, times=1):
    """Makes a method raise on its first calls. Gives the list of those."""
    method, crashes = getattr(owner, name), []

    def faulty(*arguments):
        if len(crashes) < times:
            crashes.append(arguments)
            raise RuntimeError("a fault of the gateway")
        return method(*arguments)

    monkeypatch.setattr(owner, name, faulty)
    return crashes


@pytest.mark.parametrize(
    "part", [(Fleet, "plan"), (Provisioner, "_apply"), (PodConnection, "maintain"), (LocalPod, "_run_once")]
)
async def test_a_deploy_survives_a_crash_in_any_loop_that_it_needs(controller, monkeypatch, part):
    crashes = crash_first(monkeypatch, *part)
    await deploy(controller, 1)
    assert crashes and status_of(controller.get(KEY)).cause is None


async def test_a_service_whose_passes_keep_crashing_says_so_and_holds_up_no_other(controller, monkeypatch):
    service, pending, _ = await controller.deploy(KEY, ServiceSpec(Code(TARGET)), None)
    crash_first(monkeypatch, service.fleet, "plan", times=math.inf)
    await pending.done.wait()
    assert "a fault of the gateway" in str(pending.error)
    await deploy(controller, 1, ServiceKey("default", "another"))
