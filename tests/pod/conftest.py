import pytest

from support.pods import running_pod


@pytest.fixture
async def pod(tmp_path):
    async with running_pod(tmp_path) as pod:
        yield pod
