"""A database and a part of a bucket for one test, on the servers that --state-env names."""

import secrets
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from aiokt_gateway.settings import SharedState


def read_env(path):
    return dict(line.split("=", 1) for line in Path(path).read_text().splitlines() if "=" in line)


def own_part(variables, name):
    """The same variables, for the database `name` and a prefix in the bucket."""
    database = urlsplit(variables["AIOKT_DATABASE_URL"])._replace(path=f"/{name}").geturl()
    bucket = f"{variables['AIOKT_BUCKET_URL'].rstrip('/')}/{name}"
    return variables | {"AIOKT_DATABASE_URL": database, "AIOKT_BUCKET_URL": bucket}


@pytest.fixture
async def shared_state(request, monkeypatch):
    import asyncpg

    variables, name = read_env(request.config.getoption("--state-env")), f"test_{secrets.token_hex(5)}"
    own = own_part(variables, name)
    for variable, value in own.items():
        monkeypatch.setenv(variable, value)
    server = await asyncpg.connect(variables["AIOKT_DATABASE_URL"])
    try:
        await server.execute(f"CREATE DATABASE {name}")
        yield SharedState(own["AIOKT_DATABASE_URL"], own["AIOKT_BUCKET_URL"])
    finally:
        await server.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        await server.close()
