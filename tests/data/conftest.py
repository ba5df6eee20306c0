import pytest

import aiokt as kt
from aiokt._client.data import arguments, leases
from support import sharers
from support.faults.copies import copy_of
from support.faults.machine import Machine


@pytest.fixture(scope="module")
async def machine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIOKT_DATA_QUOTA", "200Mi")
        patch.setattr(leases, "_RELEASE_TIMEOUT", None)  # the tests count on these, however slow the machine
        patch.setattr(arguments, "_CLEAN_UP_TIMEOUT", None)
        async with Machine.scratch() as machine:
            yield machine


@pytest.fixture(scope="module")
def deploy(machine):
    with copy_of(sharers) as module:
        yield lambda name, **options: kt.cls(module.Sharer, name=name).to_async(kt.Compute(**options))


@pytest.fixture(scope="module")
async def sharer(deploy):
    return await deploy("sharer")
