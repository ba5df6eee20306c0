import itertools
import subprocess
import sys

import pytest

import aiokt as kt


def train(): ...


def decorated(target, decorators):
    for decorator in decorators:
        target = decorator(target)
    return target


ORDERS = list(itertools.permutations([kt.compute(cpus=2, name="job"), kt.distribute(workers=3), kt.async_]))


@pytest.mark.parametrize("order", ORDERS)
def test_any_order_gives_the_same_handle(order):
    handle = decorated(train, order)
    assert (handle.service_name, handle.async_, handle.__name__) == ("job", True, "train")
    assert (handle.compute.cpus, handle.compute.replicas) == ("2", 3)


@pytest.mark.parametrize("order", ORDERS)
def test_only_its_own_pod_gets_the_plain_object(order, monkeypatch):
    def target(): ...

    monkeypatch.setenv("KT_SERVICE_NAME", "other-job")
    assert decorated(target, order) is not target
    monkeypatch.setenv("KT_SERVICE_NAME", "job")
    assert decorated(target, order) is target


def test_a_decorated_class_can_be_inherited_from():
    @kt.compute()
    class Base:
        size = 1

    class Child(Base): ...

    assert Child().size == 1


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="parentheses"):
        kt.compute(train)
    with pytest.raises(TypeError, match="twice"):
        decorated(train, [kt.compute(), kt.compute()])
    with pytest.raises(ValueError, match="both"):
        decorated(train, [kt.autoscale(max_scale=2), kt.distribute(workers=2)])


def test_decorating_needs_no_library():
    script = "import aiokt as kt; print(kt.async_(kt.compute(cpus=1)(kt.autoscale(max_scale=2)(len))))"
    root = kt.__file__.removesuffix("aiokt/__init__.py")
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout == "<declared service 'len'>\n", done.stderr
