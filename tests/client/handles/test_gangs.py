"""What the client knows of gangs by itself."""

import pytest

import aiokt as kt


def rank():
    pass


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda compute: compute.distribute("spmd", 2, port=1234), "port"),
        (lambda compute: compute.distribute("ray", 2, monitor_members=True), "monitor_members"),
        (lambda compute: compute.serving(balance="round_robin").distribute("spmd", 2), "balance"),
    ],
)
def test_options_that_mean_nothing_on_a_gang_are_refused(make, told):
    with pytest.raises(ValueError, match=told):
        kt.fn(rank).to(make(kt.Compute()))


def test_pod_ips_outside_a_gang(monkeypatch):
    monkeypatch.delenv("POD_IPS", raising=False)
    monkeypatch.setenv("LOCAL_IPS", "127.0.0.2, 127.0.0.1")
    assert kt.distributed.pod_ips(2) == ["127.0.0.2", "127.0.0.1"]
    with pytest.raises(kt.ServiceTimeoutError, match="2 pods, not 3"):
        kt.distributed.pod_ips(3)
    monkeypatch.delenv("LOCAL_IPS")
    with pytest.raises(kt.Error, match=r"Compute\.distribute"):
        kt.distributed.pod_ips()
