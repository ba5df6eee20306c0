import pytest

from aiokt_gateway.backends.kubernetes import gateway_address
from aiokt_gateway.settings import GatewaySettings


@pytest.mark.parametrize(
    ("search", "domain"),
    [("aiokt.svc.k8s.example svc.k8s.example", "k8s.example"), ("corp.example", "cluster.local")],
)
def test_an_alias_has_the_clusters_own_domain(tmp_path, monkeypatch, search, domain):
    (file := tmp_path / "resolv.conf").write_text(f"nameserver 10.96.0.10\nsearch {search}\n")
    monkeypatch.setattr(gateway_address, "RESOLVER_FILE", file)
    address = gateway_address.GatewayAddress.of(GatewaySettings(tmp_path), "aiokt")
    assert address.full_host == f"aiokt-gateway.aiokt.svc.{domain}"
