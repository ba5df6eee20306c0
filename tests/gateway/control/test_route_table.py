"""Which service a host and a path lead to, and who may have which route."""

from dataclasses import replace

import pytest

from aiokt.wire.errors import AuthError
from aiokt.wire.schema.spec import Code, ServiceSpec, Serving, Target
from aiokt.wire.schema.status import Interface
from aiokt_gateway.control.records import Record
from aiokt_gateway.control.route_table import RouteTable, granted_routes
from aiokt_gateway.service_key import ServiceKey

A, B, OTHER = ServiceKey("ml", "a"), ServiceKey("ml", "b"), ServiceKey("web", "a")


def deploying(*routes, over=None):
    spec = ServiceSpec(Code(Target("fn", "f")), serving=Serving(routes=routes))
    return (over or Record.new(ephemeral=False)).with_candidate("a", spec, None)


def serving(*routes):
    return deploying(*routes).promoted(Interface(), 1)


@pytest.mark.parametrize(
    ("path", "found"),
    [("/", (A, "")), ("/v1", (B, "/v1")), ("/v1/", (B, "/v1")), ("/v10", (A, "")), ("/V1", (A, ""))],
)
def test_the_longest_prefix_wins_on_whole_segments(path, found):
    table = RouteTable(lambda: None)
    table.note(A, serving("x.test", "x.test/v1/admin"))
    table.note(B, serving("X.test./v1/"))
    assert table.find("x.test", path) == found
    assert table.find("x.test", "/v1/admin/users") == (A, "/v1/admin")
    assert table.find("y.test", path) is None


def test_a_candidate_holds_its_routes_and_gets_their_requests_once_it_serves():
    table, record = RouteTable(lambda: None), deploying("new.test", over=serving("old.test"))
    table.note(A, record)
    assert table.find("old.test", "/") and not table.find("new.test", "/")
    for route in "old.test", "NEW.test/":
        table.require_free(A, [route], [(A, record)])
        with pytest.raises(ValueError, match="taken by the service ml/a"):
            table.require_free(OTHER, [route], [(A, record)])
    table.note(A, record.promoted(Interface(), 1))
    assert table.find("new.test", "/") and not table.find("old.test", "/")
    table.note(A, None)
    assert not table.is_in_use


@pytest.mark.parametrize("order", [(A, B), (B, A)])
def test_of_two_records_with_one_route_every_gateway_picks_the_older(order):
    table = RouteTable(lambda: None)
    for key in order:
        table.note(key, replace(serving("x.test"), created=1.0 if key == B else 2.0))
    assert table.find("x.test", "/").key == B


def test_a_wildcard_covers_one_label_and_yields_to_a_name():
    table = RouteTable(lambda: {"*.apps.test": "ml", "www.apps.test": "web"})
    table.require_granted("ml", ["shop.apps.test/v1"])
    for host in "www.apps.test", "apps.test", "a.b.apps.test":
        with pytest.raises(AuthError, match=rf"kt install -n ml --host \\\*\.apps\.test --host {host}`"):
            table.require_granted("ml", [host])


def test_routes_follow_a_host_to_its_next_namespace():
    grants, record = {"x.test": "ml"}, serving("x.test")
    table = RouteTable(lambda: grants)
    table.note(A, record)
    assert granted_routes(grants, "ml", ["X.test/"]) == ("x.test",)
    grants["x.test"] = "web"
    assert not table.find("x.test", "/") and not granted_routes(grants, "ml", ["x.test"])
    table.require_free(OTHER, ["x.test"], [(A, record)])
    table.note(OTHER, serving("x.test"))
    assert table.find("x.test", "/").key == OTHER
