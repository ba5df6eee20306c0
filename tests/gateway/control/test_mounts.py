"""What the controller makes of a pod that fetches a mount, or cannot."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from aiokt.wire.errors import ServiceTimeoutError, VersionMismatchError
from aiokt.wire.schema.loading import MountProgress, PodState
from aiokt.wire.schema.spec import Mount
from aiokt_gateway.control.loader import Loader
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Record
from aiokt_gateway.service_key import ServiceKey
from support.groups import group

SPEC = replace(group().spec, mounts=(Mount("weights", "models/v3"),), launch_timeout=100)
REVISION = Record.new(ephemeral=False).with_candidate("model", SPEC, None).revisions[-1]


class StandIn(SimpleNamespace):
    __hash__ = object.__hash__


def test_a_deploy_times_out_only_once_its_mounts_have_stopped_arriving():
    pending, now = PendingDeploy(REVISION, 1), time.monotonic()
    replica = StandIn(
        name="pod",
        info=SimpleNamespace(group=REVISION.group, failure=None, waiting=None),
        leaving=False,
        failures={},
        state=None,
        cause=str(MountProgress("weights", 45 << 20, 100 << 20)),
        excused_at=now + 500,
    )
    assert pending.verdict("key", [replica], now + 599) is None
    error = pending.verdict("key", [replica], now + 601)
    assert isinstance(error, ServiceTimeoutError)
    assert "pod: fetching the mount 'weights': 40% of 100 MiB" in str(error)


@pytest.mark.anyio
async def test_a_pod_that_would_ignore_mounts_is_not_loaded():
    loader = Loader(None, None, ServiceKey("default", "model"), "")
    with pytest.raises(VersionMismatchError, match="kt terminate-replica model pod"):
        await loader.load(
            SimpleNamespace(name="pod", state=PodState()),
            REVISION,
            "key",
            [],
            exclusive=False,
            in_place=False,
        )
