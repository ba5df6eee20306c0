import os
import shutil
import zipfile
from dataclasses import replace

import pytest

import aiokt
from aiokt._backup.archive import reading
from aiokt._blocking import run
from aiokt.wire.codecs import dataclass_codec, plain
from support.command import Kt

CODE = """
import os, pathlib, time

def price(n, folder=None):
    if folder:
        with pathlib.Path(folder, "runs").open("a") as runs:
            runs.write("x")
        while not pathlib.Path(folder, "go").exists():
            time.sleep(0.02)
    return os.urandom(n) if n > 100 else n * FACTOR + int(os.environ["FEE"])

FACTOR = %d
"""
SERVICES = "services: {price: {fn: 'shop.py:price', compute: {secrets: [fees]}}}"


def fresh_namespace():
    return f"backup-{os.urandom(4).hex()}"


class Shop:
    """Two revisions, a large result and a running job, and a backup of that."""

    def __init__(self, folder, elsewhere):
        self.folder, self.elsewhere, self.file = folder, elsewhere, elsewhere / "shop.zip"
        self.client = aiokt.AsyncClient(namespace=fresh_namespace())
        self.kt = Kt(folder, AIOKT_NAMESPACE=self.client.namespace, SHELL_KEY="of the deployer's shell")
        run(self.client._operate("secrets.put", {"name": "fees", "values": {"FEE": "100"}}))
        (folder / "services.yaml").write_text(SERVICES)
        for factor in 2, 3:
            (folder / "shop.py").write_text(CODE % factor)
            self.kt("deploy", "services.yaml")
        self.price = aiokt.Fn.from_name("price", client=self.client)
        self.large = self.price.options(job_id="large").spawn(9 * 1024**2).result()
        self.price.options(job_id="slow").spawn(1, str(elsewhere))
        self.report = self.kt.json("backup", str(self.file), "--secrets")
        (elsewhere / "go").touch()
        assert run(run(self.client.job("slow")).result()) == 103

    def lose_files(self):
        shutil.rmtree(aiokt.config.home / "local/data/blobs" / self.client.namespace)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("elsewhere"))
    yield shop
    run(shop.client.teardown("price"))


def states(report):
    return [each["state"] for each in report["results"]], {k: n for k, n in report["jobs"].items() if n}


def test_a_backup_holds_nothing_that_lets_anyone_in(shop):
    assert (shop.report["services"], shop.report["jobs"], shop.report["unfinished_jobs"]) == (["price"], 2, 1)
    record = (aiokt.config.home / "local/services" / shop.client.namespace / "price").read_text()
    credential = record.partition('"credential": "')[2].partition('"')[0]
    token = run(shop.client._session()).address.token
    with zipfile.ZipFile(shop.file) as archive:
        held = b"".join(map(archive.read, archive.namelist()))
    assert "of the deployer's shell" in record and credential
    assert [word for word in (credential, token, "of the deployer's shell") if word.encode() in held] == []


def test_a_restore_brings_back_services_and_results_and_runs_no_job_twice_unasked(shop):
    client = aiokt.AsyncClient(namespace=fresh_namespace())
    kt, words = shop.kt.using(AIOKT_NAMESPACE=client.namespace), ["restore", str(shop.file)]
    assert f"say where it goes, with -n {shop.client.namespace}" in kt.refuses(*words)
    words += ["-n", client.namespace]
    assert states(kt.json(*words)) == (["restored", "restored"], {"restored": 1, "in doubt": 1})
    price = aiokt.Fn.from_name("price", client=client)
    assert (price(1), run(run(client.job("large")).result())) == (103, shop.large)
    with pytest.raises(aiokt.CallLost, match="may or may not have run"):
        price.options(job_id="slow").spawn(1, str(shop.elsewhere)).result()
    assert (shop.elsewhere / "runs").read_text() == "x"
    assert "unchanged" in kt("deploy", "services.yaml").stdout

    run(client.rollback("price"))
    assert states(kt.json(*words, "--rerun-jobs")) == (["kept", "kept"], {"queued": 1, "kept": 1})
    assert run(run(client.job("slow")).result()) == 102
    assert states(kt.json(*words, "--rerun-jobs"))[1] == {"kept": 2}
    assert (shop.elsewhere / "runs").read_text() == "xx"
    run(client.teardown("price"))


def test_lost_files_are_reported_and_come_back_with_a_restore_or_a_deploy(shop):
    kt, before = shop.kt, shop.file.read_bytes()
    shop.lose_files()
    assert "lost files of price" in kt.json("check", code=1)[-1]["detail"]
    token = run(shop.client._operate("tokens.create", {"name": "watcher", "scope": "call"}))
    watcher = kt.using(AIOKT_API_URL=run(shop.client._session()).address.url, AIOKT_TOKEN=token)
    assert "lost files of price" in watcher.json("check", code=1)[-1]["detail"]
    assert "so it is not replaced" in kt.refuses("backup", str(shop.file), code=1)
    assert shop.file.read_bytes() == before
    assert states(kt.json("restore", str(shop.file))) == (["kept", "mended"], {"kept": 2})
    assert run(shop.client.status("price")).lost_files == 0

    shop.lose_files()
    [replica] = run(shop.client.status("price")).replicas
    run(shop.client.terminate_replica("price", replica.name))
    kt("deploy", "services.yaml")
    status = run(shop.client.status("price"))
    assert (status.revision, status.cause, shop.price(1)) == (3, None, 103)


def test_what_is_restored_is_checked_as_a_deploy_or_a_spawn_is(shop):
    def restore_service(saved):
        run(client._operate("restore.service", {"saved": dataclass_codec.dump(saved)}))

    def with_spec(**changes):
        return replace(
            service, serving=replace(service.serving, spec=replace(service.serving.spec, **changes))
        )

    client = aiokt.AsyncClient(namespace=fresh_namespace())
    with reading(shop.file) as backup:
        service, job = backup.service(backup.services[0]), backup.jobs(backup.pages[0])[0]
        with pytest.raises(ValueError, match="were not uploaded"):  # though another namespace has them
            restore_service(service)
        assert run(client._operate("blobs.read", {"digests": service.blobs})) == []
        run(client._upload(backup.blobs(service)))
    for saved, error, cause in [
        (service, aiokt.SecretNotFound, "fees"),
        (replace(service, name="../other"), ValueError, "the service's name"),
        (replace(service, replicas=10**6), ValueError, "replicas"),
        (replace(service, earlier=(service.serving,)), ValueError, "not in order"),
        (with_spec(launch_timeout=-1.0), ValueError, "launch_timeout"),
    ]:
        with pytest.raises(error, match=cause):
            restore_service(saved)
    for changes, cause in [
        ({"settings": {"options": {"job": "another"}}}, "cannot have the option"),
        ({"id": ""}, "a job's id"),
        ({"state": "succeeded"}, "does not fit its times"),
        ({"created": float("nan")}, "is no number"),
    ]:
        page = plain.pack(dataclass_codec.dump([job, replace(job, **changes)]))
        with pytest.raises(ValueError, match=cause):
            run(client._operate("restore.jobs", {"page": page}))
    assert (run(client.services()), run(client.jobs())) == ([], [])


@pytest.mark.parametrize("scope", ["call", "deploy"])
def test_only_the_namespaces_own_deploy_token_takes_or_restores_a_backup(shop, scope):
    namespace = shop.client.namespace if scope == "call" else fresh_namespace()
    token = run(shop.client._operate("tokens.create", {"name": "guest", "scope": scope}, namespace))
    guest = aiokt.AsyncClient(run(shop.client._session()).address.url, token, shop.client.namespace)
    for name in (
        "blobs.read",
        "backup.service",
        "backup.jobs",
        "backup.secret",
        "restore.service",
        "restore.jobs",
    ):
        with pytest.raises(aiokt.AuthError):
            run(guest._operate(name, {}))


@pytest.mark.cluster
def test_a_backup_from_one_backend_restores_on_the_other(installation, tmp_path):
    local = Kt(tmp_path, AIOKT_BACKEND="local", AIOKT_NAMESPACE=fresh_namespace())
    cluster = Kt(tmp_path, **installation.settings | {"AIOKT_NAMESPACE": installation.other_namespace})
    (tmp_path / "mover.py").write_text("def triple(n):\n    return 3 * n\n")
    (tmp_path / "services.yaml").write_text(
        "services: {mover: {fn: 'mover.py:triple', compute: {cpus: 10m}}}"
    )
    local("deploy", "services.yaml")
    for origin, destination, file in (local, cluster, "there.zip"), (cluster, local, "back.zip"):
        origin("backup", file)
        origin("teardown", "mover", "--yes")
        destination("restore", file, "--service", "mover", "-n", destination.variables["AIOKT_NAMESPACE"])
        assert destination("call", "mover", "14").stdout.strip() == "42"
    local("teardown", "mover", "--yes")
