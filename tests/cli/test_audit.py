"""`kt audit`, and what the gateway puts in that log."""

import signal

from aiokt.wire.host.home import LocalHome
from aiokt_gateway.routes.operations.registry import OPERATIONS

SERVICE = """
import asyncio
import aiokt as kt

@kt.compute(cpus=0.1)
async def nap(seconds):
    await asyncio.sleep(seconds)
"""
CHANGE_NOTHING = {"audit", "logs", "describe", "calls", "stacks", "mounts.find", "keys.exist", "jobs.totals"}
CHANGE_NOTHING |= {"backup.service", "backup.jobs", "volumes.get", "tokens.refresh"}
CHANGE_NOTHING |= {
    "errors",
    "logs.latest",
    "jobs.page",
    "jobs.describe",
    "batches.overview",
    "batches.failures",
}
CHANGE_NOTHING |= {
    f"{kind}.list" for kind in ("jobs", "batches", "schedules", "secrets", "volumes", "tokens")
}
PARTS_OF_A_DEPLOY = {"blobs.missing", "blobs.write", "blobs.read", "blobs.check"}


def test_whatever_a_deploy_token_can_change_is_audited():
    silent = {name for name, each in OPERATIONS.items() if each.scope == "deploy" and each.audited is None}
    assert silent == CHANGE_NOTHING | PARTS_OF_A_DEPLOY
    for name, each in OPERATIONS.items():
        assert set(each.audited or ()) <= {"name", *each.signature.parameters}, name


def test_the_log_says_who_did_what_and_outlasts_the_service_and_the_gateway(alone):
    def entries(*words):
        return [line.split(" ", 1)[1] for line in alone("audit", *words).stdout.splitlines()]

    (alone.directory / "napping.py").write_text(SERVICE)
    token = alone("token", "create", "ci", "--scope", "deploy").stdout.strip()
    ci = alone.using(AIOKT_API_URL=alone.json("local", "status")["url"], AIOKT_TOKEN=token)
    ci("deploy", "napping.py")
    ci("scale", "nap", "0")
    (alone.directory / "naps").write_text("1\n")
    ci("batches", "spawn", "nap", "naps", "--name", "night")
    ci("batches", "cancel", "night")
    ci.refuses("token", "revoke", "none\nsuch", "--yes")
    ci.using(PASSWORD="hunter2")("secrets", "create", "login", "-v", "PASSWORD")
    alone("teardown", "nap", "--yes")
    gateway = LocalHome(alone.directory / "home").gateway().process
    gateway.signal(signal.SIGTERM)
    gateway.wait(60)

    assert [entry.partition(" id=")[0] for entry in entries("nap")] == [
        'ci deploy name="nap"',
        'ci scale name="nap" replicas=0',
        'ci batches.cancel name="nap"',
        'owner teardown name="nap" purge=false',
    ]
    assert entries()[0] == 'owner tokens.create name="ci" scope="deploy"'
    assert 'ci tokens.revoke name="none\\nsuch" failed: ValueError' in entries()
    assert alone.json("audit", "--tail", "1")["action"] == "teardown"
    assert "hunter2" not in str(entries()) and token not in str(entries())
    assert entries("-n", "another") == []
    caller = alone("token", "create", "web").stdout.strip()
    url = alone.json("local", "status")["url"]
    assert "scope 'deploy'" in alone.using(AIOKT_API_URL=url, AIOKT_TOKEN=caller).refuses("audit", code=4)
