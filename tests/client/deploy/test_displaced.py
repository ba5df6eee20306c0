"""Which deploys under one name are an accident. tests/contract/test_targets.py has one from end to end."""

import functools
import importlib
import sys
import warnings

import pytest

import aiokt as kt
from aiokt._client.deploy.displaced import note_deploy
from aiokt._client.deploy.submit import DeployBundle, DeployOptions
from aiokt.wire.schema.status import Interface, ServiceInfo
from support.trees import write_tree

SOURCE = """
class Model:
    def __init__(self, size): ...
def scale(x, by): ...
def times(by):
    return lambda x: x * by
"""


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_tree(tmp_path, {"displaced_models.py": SOURCE}))
    monkeypatch.delitem(sys.modules, "displaced_models", raising=False)
    return importlib.import_module("displaced_models")


def deployed(handle, **init_args):
    """As a deploy leaves it, with no gateway."""
    service = handle._service
    bundle = DeployBundle.pack(service, DeployOptions(kt.Compute(), init_args), "default")
    service.info = ServiceInfo(bundle.name, "default", 1, service.kind, "", Interface())
    service.deployed = bundle.name
    note_deploy(service, bundle.package.code)
    return handle


def warnings_of(handle):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        handle.__aiokt_state__()
    return " ".join(str(each.message) for each in caught)


def test_other_init_args(models):
    small, large = deployed(kt.cls(models.Model), size=1), deployed(kt.cls(models.Model), size=2)
    assert "Model with other init_args" in warnings_of(small)
    assert not warnings_of(small) and not warnings_of(large)


def test_other_lambdas_closures_and_partials(models):
    first = deployed(kt.fn(lambda: 1))
    deployed(kt.fn(lambda: 2))
    assert warnings_of(first).count("<lambda> of line") == 2
    for make in models.times, lambda by: functools.partial(models.scale, by=by):
        first = deployed(kt.fn(make(2)))
        deployed(kt.fn(make(2)))
        assert not warnings_of(first)
        deployed(kt.fn(make(3)))
        assert "with other values" in warnings_of(first)


def test_a_redeploy_and_a_chosen_name_are_no_accident(models):
    first = deployed(kt.cls(models.Model), size=1)
    deployed(kt.cls(models.Model), size=1)
    assert not warnings_of(first)
    assert not warnings_of(deployed(first, size=2))
    deployed(kt.fn(models.scale, name="model"))
    assert not warnings_of(first)
