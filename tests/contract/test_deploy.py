"""Deploying a service, finding it again and managing it."""

import asyncio
import threading

import pytest

import aiokt as kt
from support.callers import python, service_names, small

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def adder(backend, callees):
    return kt.fn(callees.add).to(small())


async def test_a_service_is_found_by_name_or_by_its_object(adder, callees):
    assert adder(1, b=2) == kt.fn(name="add")(1, 2) == kt.fn(callees.add)(1, 2) == 3
    assert await (await kt.Fn.from_name_async("add"))(4) == 4
    never_sent = kt.fn(callees.add)
    assert await asyncio.gather(*(never_sent(i, async_=True) for i in range(5000))) == list(range(5000))
    with pytest.raises(TypeError, match=r"kt\.Fn\.from_name"):
        kt.cls(name="add")
    with pytest.raises(ValueError, match="absent"):
        kt.fn(name="absent")


def test_a_handle_describes_its_service(adder):
    found = kt.fn(name="add")
    for handle in (adder, found):
        assert (handle.name, handle.service_name, handle.namespace) == ("add", "add", kt.config.namespace)
        assert handle.endpoint() == f"{handle.base_endpoint}/add"
        assert handle.endpoint().endswith(f"/{kt.config.namespace}/add/add")
        assert handle.service_config["pod"]["cpus"] == "10m" and handle.compute.replicas == 1
    with pytest.raises(ValueError, match="only the name"):
        found.to(small())


async def test_get_if_exists_and_dryrun_deploy_nothing(adder, callees):
    reused = await kt.fn(callees.count_to, name="add").to_async(small(), get_if_exists=True)
    assert await reused(1, 2) == 3
    dry = await kt.fn(callees.add, name="dry").to_async(small(replicas=3), dryrun=True)
    assert dry.service_config["replicas"] == 3 and "dry" not in await service_names()


async def test_a_redeploy_keeps_the_pods_and_makes_a_new_instance(backend, callees):
    first = await kt.cls(callees.Kit, name="twice").to_async(small(), init_args={"value": (1,)})
    replica = await first.where()
    assert await first.held() == (1,) and await first.mark("x") == 1
    second = first.to(small().serving(max_surge=2), init_args={"value": 2})
    assert second.held() == await first.held() == 2
    assert second.mark("x") == 1 and second.where() == replica

    with pytest.raises(kt.StartupError, match="unknown"):
        await first.to_async(small(), init_args={"unknown": 1})
    with pytest.raises(kt.SerializationError, match=r"init_args\['value'\]"):
        await first.to_async(small(), init_args={"value": threading.Lock()})
    assert await first.held() == 2

    async with kt.AsyncClient() as client:
        await client.rollback("twice")
        assert (await client._describe("twice", None)).spec.serving.max_surge == 2
    assert await first.held() == (1,)
    await first.teardown()
    with pytest.raises(kt.ServiceNotFound):
        await first.held()


async def test_prefixes_are_searched_but_a_teardown_keeps_to_its_own(backend, callees, monkeypatch):
    monkeypatch.setenv("AIOKT_USERNAME", "ada")
    mine = await kt.fn(callees.add, name="shared").to_async(small())
    assert mine.service_name == "ada-shared"
    monkeypatch.setenv("AIOKT_USERNAME", "bob")
    monkeypatch.setenv("GITHUB_HEAD_REF", "ada")
    theirs = await kt.Fn.from_name_async("shared")
    assert theirs.service_name == kt.fn(name="shared", reload_prefixes="ada").service_name == "ada-shared"
    async with kt.AsyncClient() as client:
        assert (await client.status("shared")).name == "ada-shared"
        for teardown in (theirs.teardown(), client.teardown("shared")):
            with pytest.raises(kt.ServiceNotFound, match="bob-shared"):
                await teardown
        await client.teardown("ada-shared")
    assert "ada-shared" not in await service_names()


async def test_a_client_manages_a_service(backend, callees, tmp_path):
    async with kt.AsyncClient() as client, kt.cls(callees.Kit).ephemeral(small(), client=client) as kit:
        name = kit.service_name
        status = await client.status(name)
        assert (status.state, status.endpoint.startswith(kit.base_endpoint)) == ("ready", True)
        [first] = (replica.name for replica in status.replicas)

        await kit.say("kept")
        async for line in client.logs(name, follow=True):
            if line.text == "kept":
                assert line.replica == first
                break
        [file] = await client.download_logs(name, tmp_path / "logs")
        assert file.name == f"{first}.log" and "kept\n" in file.read_text()

        await client.scale(name, replicas=2)
        await client.terminate_replica(name, first)
        async for status in client.watch(name):
            ready = [replica.name for replica in status.replicas if replica.state == "ready"]
            if len(ready) == 2 and first not in ready:
                break
    assert name not in await service_names()


def test_deploying_and_calling_never_block_the_loop(backend, tmp_path):
    source = """
        import asyncio, sys, threading, traceback
        import aiokt as kt

        class Model:
            def __init__(self, size):
                self.size = size

            def predict(self, x):
                print("predicting")
                return x

            def generate(self):
                yield self.size

        BLOCKING = ("open", "import", "os.listdir", "os.scandir", "subprocess.Popen", "time.sleep",
                    "socket.getaddrinfo", "fcntl.flock")
        watching, blocked = False, []

        def audit(event, arguments):
            global watching
            if watching and event in BLOCKING and threading.current_thread() is threading.main_thread():
                watching = False
                blocked.append(f"{event} {arguments[0]}\\n" + "".join(traceback.format_stack(limit=12)))
                watching = True

        async def main(handle, compute):
            global watching
            await asyncio.to_thread(int)  # asyncio loads its thread pool
            watching = True
            model = await handle.to_async(compute, init_args={"size": 1})
            assert await model.predict(bytes(1 << 20)) == bytes(1 << 20)
            assert await model.predict((1,), serialization="json") == [1]
            assert [item async for item in model.generate()] == [1]
            found = await type(handle).from_name_async("model")
            assert await found.predict.map(range(3)) == [0, 1, 2]
            await model.teardown()
            assert not blocked, blocked[0]
            open(__file__).close()
            watching = False
            assert len(blocked) == 1, "the hook sees nothing"

        if __name__ == "__main__":
            sys.addaudithook(audit)
            asyncio.run(main(kt.cls(Model), kt.Compute(cpus="10m")))
        """
    python(tmp_path, source)
