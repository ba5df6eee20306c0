import pytest

from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.postgres import connect


@pytest.fixture
def embedded(tmp_path):
    return GatewaySettings(tmp_path)


@pytest.fixture
def shared(tmp_path, shared_state):
    return GatewaySettings(tmp_path, shared_state)


@pytest.fixture(params=["embedded", pytest.param("shared", marks=pytest.mark.shared)])
def settings(request, anyio_backend):
    """Whatever is tested with these is the contract of both databases."""
    return request.getfixturevalue(request.param)


@pytest.fixture
async def connection(shared):
    connection = await connect(shared.shared.database_url)
    yield connection
    connection.terminate()
