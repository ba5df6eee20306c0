import asyncio
import threading

import pytest

import aiokt as kt
from support.callers import python, small

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def adder(backend, callees):
    return kt.fn(callees.add).to(small())


async def names():
    async with kt.AsyncClient() as client:
        return {status.name for status in await client.services()}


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
    assert dry.service_config["replicas"] == 3 and "dry" not in await names()


async def test_a_redeploy_keeps_the_pods_and_makes_a_new_instance(backend, callees):
    first = await kt.cls(callees.Kit, name="twice").to_async(small(), init_args={"value": (1,)})
    replica = await first.where()
    assert await first.held() == (1,) and await first.mark("x") == 1
    second = first.to(small(), init_args={"value": 2})
    assert second.held() == await first.held() == 2
    assert second.mark("x") == 1 and second.where() == replica

    with pytest.raises(kt.StartupError, match="unknown"):
        await first.to_async(small(), init_args={"unknown": 1})
    with pytest.raises(kt.SerializationError, match=r"init_args\['value'\]"):
        await first.to_async(small(), init_args={"value": threading.Lock()})
    assert await first.held() == 2

    async with kt.AsyncClient() as client:
        await client.rollback("twice")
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
    assert "ada-shared" not in await names()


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
    assert name not in await names()


async def test_an_ephemeral_service_outlasts_another_client_that_updates_it(backend, callees):
    async with kt.cls(callees.Kit).ephemeral(small()) as kit:
        async with kt.AsyncClient() as visitor:
            await visitor.rollback(kit.service_name, revision=1)
        assert await kit.echo(1) == 1
    assert kit.service_name not in await names()


async def test_a_plain_deploy_over_an_ephemeral_service_outlasts_its_block_and_its_client(backend, callees):
    async with kt.AsyncClient() as owner:
        bystander = await kt.fn(callees.add).ephemeral(small(), client=owner).__aenter__()
        async with kt.cls(callees.Kit).ephemeral(small(), client=owner) as kit:
            lasting = await kt.cls(callees.Kit, name=kit.service_name).to_async(small())
        assert await lasting.echo(1) == 1
    while bystander.service_name in await names():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    assert await lasting.echo(2) == 2
    await lasting.teardown()


async def test_a_plain_deploy_that_fails_leaves_a_service_ephemeral(backend, callees):
    async with kt.cls(callees.Kit).ephemeral(small()) as kit:
        with pytest.raises(kt.StartupError, match="nonsense"):
            await kt.cls(callees.Kit, name=kit.service_name).to_async(small(), init_args={"nonsense": 1})
    assert kit.service_name not in await names()


async def test_adding_an_image_step_leaves_a_service_ephemeral(backend, callees, tmp_path):
    (tmp_path / "late.txt").write_text("late")
    async with kt.cls(callees.Kit).ephemeral(small()) as kit:
        await kit.compute.rsync_async(tmp_path / "late.txt")
        assert await kit.echo(1) == 1
    assert kit.service_name not in await names()


async def test_an_ephemeral_service_ends_with_its_process(backend, tmp_path):
    source = """
        import aiokt as kt

        factor = 3
        remote = kt.fn(lambda x: x * factor).ephemeral(kt.Compute(cpus="10m")).__enter__()
        print(remote(2), remote.service_name)
        """
    result, name = python(tmp_path, source, name=None).stdout.split()
    assert result == "6" and name.startswith("lambda-")
    async with kt.AsyncClient() as client:
        # Sooner than the 30 seconds that the gateway gives a client that left without a word.
        async with asyncio.timeout(25):
            while any(s.name == name and s.state != "stopping" for s in await client.services()):  # noqa: ASYNC110
                await asyncio.sleep(0.05)


def test_a_lone_script_sees_edits_to_its_helper_and_sends_nothing_else(backend, tmp_path):
    (tmp_path / "unrelated.txt").write_text("private")
    (tmp_path / "helper.py").write_text("VALUE = 1")
    source = """
        import os, pathlib
        import aiokt as kt

        print("imported")

        def read():
            import helper
            return helper.VALUE, "unrelated.txt" in os.listdir(os.path.dirname(__file__))

        if __name__ == "__main__":
            remote = kt.fn(read).to(kt.Compute(cpus="10m"))
            assert remote() == (1, False)
            pathlib.Path("helper.py").write_text("VALUE = 22")
            assert remote.deploy()() == (22, False)
            os.remove("helper.py")
            try:
                remote.to(remote.compute, stream_logs=False)()
            except ImportError:
                remote.teardown()
                print("gone")
        """
    lines = python(tmp_path, source).stdout.splitlines()
    assert [line.rpartition(") ")[2] for line in lines] == ["imported"] * 3 + ["gone"]
    assert lines[1].startswith("(read-")


def test_a_script_without_a_guard_is_told_so(backend, tmp_path):
    source = """
        import aiokt as kt

        def unguarded():
            pass

        kt.fn(unguarded).to(kt.Compute(cpus="10m"))
        """
    done = python(tmp_path, source, check=False)
    assert done.returncode == 1 and 'if __name__ == "__main__":' in done.stderr.splitlines()[-1]


async def test_a_command_runs_to_its_exit_code(backend, tmp_path):
    (tmp_path / "job.py").write_text("raise SystemExit(4)")
    async with kt.App(["python", "job.py"], directory=tmp_path).ephemeral(small()) as job:
        assert await job.wait() == 4
        assert job.endpoint("/x") == f"{job.base_endpoint}/http/x"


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
