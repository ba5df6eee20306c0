"""What earlier releases stored must open whole. Never edit a sample: a new format gets a new directory."""

import asyncio
import contextlib
import dataclasses
import datetime
import decimal
import json
import shutil
import sqlite3
import sys
import time
import types
from pathlib import Path

import pytest

import aiokt as kt
from aiokt._backup.archive import reading
from aiokt._backup.restoring import Restorer
from aiokt._cluster.plan import GatewayOptions, installed_plan
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt.wire.storage.manifest import parse_manifest
from aiokt_gateway.backends.kubernetes import enrolment
from aiokt_gateway.control.records import group_name, pack_record, parse_record
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.log_runs import LogKey
from support.stored_logs import history_of, kept, log_store

pytestmark = pytest.mark.anyio

SAMPLES = Path(__file__).with_name("samples") / "1"
STORED_SERVICE = "local/services/default/greeter"


def renew_jobs(path):
    """Outcomes are kept for seven days, and the sample is older. A trigger counts each as ending again."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        queues = database.execute("SELECT unfinished, namespace, service FROM queues").fetchall()
        database.execute("UPDATE jobs SET ended = ? WHERE ended IS NOT NULL", [time.time()])
        database.execute("UPDATE jobs SET due = 0")
        database.executemany("UPDATE queues SET unfinished = ? WHERE namespace = ? AND service = ?", queues)


@pytest.fixture(scope="module")
async def client():
    """A gateway that starts on the files that another left when it was killed."""
    async with kt.testing.gateway() as client:
        shutil.copytree(SAMPLES / "home", kt.config.home, dirs_exist_ok=True)
        record = kt.config.home / STORED_SERVICE
        host = json.dumps({"python": sys.executable, "path": sys.path})
        record.write_text(record.read_text().replace('{"python": "PYTHON"}', host))
        renew_jobs(kt.config.home / "local/data/jobs.sqlite")
        yield client


async def test_a_stored_service_serves_from_its_blobs(client):
    greeter = await kt.Cls.from_name_async("greeter")
    assert await greeter.greet("Ada") == "Grüß dich, Ada"
    status = await client.status("greeter")
    assert [(each.number, each.state) for each in status.revisions] == [(1, "retired"), (2, "serving")]
    assert [replica.name for replica in status.replicas] == ["greeter-19def93d-5109c64e"]


async def test_stored_jobs_keep_their_outcomes_and_unfinished_ones_run(client):
    jobs = {job.id: job for job in await client.jobs("greeter")}
    assert await jobs["succeeded"].result() == "Grüß dich, Ada"
    assert [line.text async for line in jobs["succeeded"].logs()] == ["greeting Ada"]
    assert await jobs["values"].result() == {
        (1, 2): {3},
        "big": 2**70,
        "day": datetime.date(2001, 2, 3),
        "sum": decimal.Decimal("1.10"),
        "raw": b"\xff",
        "z": 1j,
    }
    with pytest.raises(KeyError, match="nobody"):
        await jobs["failed"].result()
    with pytest.raises(kt.JobCancelled):
        await jobs["cancelled"].result()
    assert await jobs["queued"].result() == await jobs["running"].result() == "Grüß dich, Grace"


async def test_stored_tokens_secrets_and_volumes_are_there(client):
    url = (await client._session()).address.url
    async with kt.AsyncClient(url=url, token="sample-caller-token") as caller:
        assert [status.name for status in await caller.services()] == ["greeter"]
        with pytest.raises(kt.AuthError):
            await caller.teardown("greeter")
    secret = await client._operate("secrets.get", {"name": "sample", "reveal": True})
    assert secret["values"] == {"WORD": "sésame"}
    assert (await kt.Volume.from_name_async("notes")).size == "1Gi"


async def test_a_backup_is_restored_whole(client, monkeypatch):
    def restore():
        with reading(SAMPLES / "backup.zip") as backup:
            [page] = backup.pages  # Outcomes are kept for seven days, and the sample is older.
            jobs = [dataclasses.replace(job, ended=job.ended and time.time()) for job in backup.jobs(page)]
            monkeypatch.setattr(backup, "jobs", lambda _: jobs)
            restorer = Restorer(fresh, backup, (), dry_run=False)
            return [each.state for each in (*restorer.secrets(), *restorer.services())], restorer.jobs(
                rerun=True
            )

    async with kt.AsyncClient(namespace="restored") as fresh:
        await fresh._operate("volumes.create", {"name": "notes", "size": "1Gi", "mount_path": "/ktfs/notes"})
        assert await asyncio.to_thread(restore) == (["restored"] * 2, {"restored": 4, "queued": 2})
        jobs = {job.id: job for job in await fresh.jobs()}
        assert await jobs["queued"].result() == await jobs["running"].result() == "Grüß dich, Grace"
        assert await jobs["succeeded"].result() == "Grüß dich, Ada"
        assert [line.text async for line in jobs["succeeded"].logs()] == ["greeting Ada"]
        with pytest.raises(KeyError, match="nobody"):
            await jobs["failed"].result()
        status = await fresh.status("greeter")
        assert [(each.number, each.state) for each in status.revisions] == [(1, "retired"), (2, "serving")]
        secret = await fresh._operate("secrets.get", {"name": "sample", "reveal": True})
        assert secret["values"] == {"WORD": "sésame"}


async def test_stored_logs_and_events(tmp_path):
    shutil.copy(SAMPLES.with_name("2") / "logs.sqlite", tmp_path)
    output = LogKey("default", "greeter", "output")
    async with log_store(GatewaySettings(tmp_path), clock=lambda: 2000.0) as store:
        assert await store.latest(output[:2]) == 1500.5
        assert await kept(store, output) == ["of its predecessor", "starting", "Grüß dich \udcff"]
        assert await kept(store, output._replace(kind="events")) == ["revision 1 is serving"]
        history = await history_of(store, output, 1500.5, request_id="id-1")
        assert history.snapshot.position == {"b2": 2}
        line = {"text": "Grüß dich \udcff", "replica": "greeter-1", "time": 1502.0, "rank": 3}
        assert [batch async for batch in history.batches()] == [
            [line | {"request_id": "id-1", "source": "b2", "number": 2}]
        ]


def test_a_record_keeps_every_field():
    stored = (SAMPLES / "records/every-field.json").read_bytes()
    assert json.loads(pack_record(parse_record(stored)))["record"] == json.loads(stored)["record"]


def among(old, new):
    """`new`, without the fields that `old` does not have."""
    if isinstance(old, dict):
        return {key: among(old[key], new[key]) for key in old}
    return [among(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_fields_that_a_record_leaves_out_keep_their_meaning():
    meaning = json.loads((SAMPLES / "records/defaults.meaning.json").read_bytes())
    record = parse_record((SAMPLES / "records/defaults.json").read_bytes())
    assert among(meaning, dataclasses.asdict(record)) == meaning


def test_a_stored_spec_keeps_its_pods():
    for revision in parse_record((SAMPLES / "home" / STORED_SERVICE).read_bytes()).revisions:
        assert group_name("greeter", revision.spec) == revision.group


def test_a_manifest():
    assert parse_manifest((SAMPLES / "manifest.json").read_bytes()) == [
        ("données/ü.txt", "b" * 64, 0, False),
        ("raw-\udcff", "c" * 64, 2**32, False),
        ("run.sh", "a" * 64, 10, True),
    ]


def test_settings(tmp_path, monkeypatch):
    shutil.copy(SAMPLES / "config.yaml", tmp_path)
    monkeypatch.setenv("AIOKT_HOME", str(tmp_path))
    expected = {
        "username": "ada",
        "prefix": "team",
        "namespace": "research",
        "backend": "kubernetes",
        "api_url": "https://gateway.example.com",
        "token": "sample-token",
        "ca_file": "/etc/aiokt/ca.pem",
        "kubeconfig": "/etc/aiokt/kubeconfig",
        "kube_context": "staging",
        "install_namespace": "platform",
        "stream_logs": False,
        "stream_metrics": False,
        "launch_timeout": 120,
        "volumes": ["notes", "models"],
    }
    assert {key: getattr(kt.config, key) for key in expected} == expected


def test_the_configuration_of_a_cluster():
    data = {path.name: path.read_text() for path in (SAMPLES / "cluster").iterdir()}
    index = "https://packages.example.com/simple"
    namespaces = {
        "plain": NamespaceDefaults(),
        "research": NamespaceDefaults(["pull"], index, {"runAsUser": 7}, ["trainer"], True),
    }
    plan = installed_plan(types.SimpleNamespace(find=lambda _: {"data": data}), "aiokt")
    assert enrolment.parse(data["config.json"]) == plan.namespaces == namespaces
    assert plan.gateway == GatewayOptions(
        "registry.example.com/gateway:1", "python:3.12-slim", index, ["pull"], "tls", "20Gi", "fast"
    )
