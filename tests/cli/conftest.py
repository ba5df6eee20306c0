import os

import pytest

from support.command import Kt


@pytest.fixture
def kt(tmp_path):
    """In an empty directory and a namespace of its own, on the gateway that all tests share."""
    return Kt(tmp_path, AIOKT_NAMESPACE=f"cli-{os.urandom(4).hex()}")


@pytest.fixture
def alone(tmp_path):
    """With a home of its own."""
    return Kt(tmp_path, AIOKT_HOME=str(tmp_path / "home"))
