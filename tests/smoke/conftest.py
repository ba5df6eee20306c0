import os

import pytest

from support.command import Kt


@pytest.fixture
def kt(tmp_path):
    return Kt(tmp_path, AIOKT_NAMESPACE=f"smoke-{os.urandom(4).hex()}")
