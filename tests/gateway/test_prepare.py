"""What `kt install` runs in a pod, here against servers on this machine."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from aiokt.wire.errors import Error
from aiokt_gateway.store.lock import sole_use_of

pytestmark = [pytest.mark.shared, pytest.mark.anyio]


@pytest.fixture
def check():
    from aiokt_gateway.store.identity import check_shared_state

    return lambda state, known=None, running=(): check_shared_state(state, known, set(running))


async def execute(state, statement):
    from aiokt_gateway.store.postgres import connect

    connection = await connect(state.database_url)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


async def announce(state, name):
    values = f"'{name}', '{name}', '', '', now() + interval '1 hour'"
    await execute(state, f"INSERT INTO gateways (id, name, address, version, seen) VALUES ({values})")


async def test_the_database_of_another_installation_is_refused(shared_state, check):
    identity = await check(shared_state)
    await announce(shared_state, "first")
    assert await check(shared_state, identity, ["first", "second"]) == identity
    with pytest.raises(Error, match=r"another installation use this database \(first\)"):
        await check(shared_state)


async def test_running_gateways_keep_their_database(shared_state, check):
    known = await check(shared_state)
    await execute(shared_state, "DROP SCHEMA aiokt CASCADE")
    with pytest.raises(Error, match="not the database that the running gateways use"):
        await check(shared_state, known, ["first"])
    with pytest.raises(Error, match="holds the files of gateways with another database"):
        await check(shared_state)
    anew = await check(shared_state, known)  # they have been stopped
    assert anew != known
    await announce(shared_state, "first")  # or they have made it anew themselves
    assert await check(shared_state, known, ["first"]) == anew


async def test_running_gateways_keep_their_bucket(shared_state, check):
    known = await check(shared_state)
    elsewhere = replace(shared_state, bucket_url=f"{shared_state.bucket_url}-other")
    with pytest.raises(Error, match="not the bucket that holds the running gateways' files"):
        await check(elsewhere, known, ["first"])
    assert await check(elsewhere, known) == known


async def test_a_database_that_cannot_be_written_is_refused(shared_state, check):
    await check(shared_state)
    url = f"{shared_state.database_url}?default_transaction_read_only=on"
    with pytest.raises(Error, match="read-only"):
        await check(replace(shared_state, database_url=url))


def prepare(outcome, *arguments, **variables):
    command = [sys.executable, "-m", "aiokt_gateway.prepare", "--outcome", outcome, *arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | variables, text=True, **streams)


@pytest.mark.parametrize(
    ("variable", "spoil", "cause"),
    [
        ("AIOKT_DATABASE_URL", lambda url: f"postgresql://who:hunter2@{url.rpartition('@')[2]}", '"who"'),
        ("AIOKT_DATABASE_URL", lambda url: f"postgresql://me:a/hunter2@{url.rpartition('@')[2]}", "%2F"),
        ("AIOKT_BUCKET_URL", lambda _: "s3://absent-bucket", "s3://absent-bucket cannot be used"),
        ("AWS_SECRET_ACCESS_KEY", lambda _: "hunter2", "403"),
    ],
)
async def test_a_wrong_value_gives_its_cause_and_no_secret(shared_state, tmp_path, variable, spoil, cause):
    process = prepare(outcome := tmp_path / "outcome", **{variable: spoil(os.environ[variable])})
    printed, _ = process.communicate()
    assert process.returncode == 1 and cause in outcome.read_text()
    assert "hunter2" not in printed + outcome.read_text()


async def test_a_move_waits_for_the_lone_gateway(shared_state, tmp_path, check):
    quoted = {name: f'"{value}"\r' for name, value in os.environ.items() if name.startswith("AWS_")}
    with sole_use_of(tmp_path):
        process = prepare(outcome := tmp_path / "outcome", "--move", tmp_path, **quoted)
        assert process.stdout.readline().startswith("Waiting for the gateway that is using")
    process.communicate()
    assert (process.returncode, outcome.read_text()) == (0, await check(shared_state))
