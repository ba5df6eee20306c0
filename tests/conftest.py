import os
import signal
import sys

import pytest

pytest_plugins = [
    "support.browser",
    "support.buckets",
    "support.cluster",
    "support.order",
    "support.quick",
    "support.shared_state",
    "support.several_gateways",
]


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", help="also run the tests that need a cluster, on this one")
    parser.addoption(
        "--state-env",
        help="also run the tests that need PostgreSQL and a bucket, which this env file names. With "
        "--kubeconfig these are servers for pods, and only the tests on the cluster use them",
    )
    parser.addoption("--gateways", type=int, help="run tests/contract on this many, with --state-env")
    parser.addoption(
        "--faults", type=int, help="tests/faults: inject this many in each run (default: one of each)"
    )
    parser.addoption(
        "--calls", type=int, default=0, help="tests/faults: go on until this many calls have ended"
    )
    parser.addoption(
        "--fault-seed", type=int, default=0, help="tests/faults: another order of faults and work"
    )


def pytest_configure():
    # A script's background job ignores Ctrl-C, and so would every program that a test interrupts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Where Python may not write bytecode, each worker of each run would rewrite every assert anew."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        return (yield)


def pytest_collection_modifyitems(config, items):
    has_cluster, has_state = bool(config.getoption("--kubeconfig")), bool(config.getoption("--state-env"))

    def can_run(item):
        on_cluster = bool(item.get_closest_marker("cluster"))
        if item.get_closest_marker("shared"):  # the servers are reached from pods or from here, not both
            return has_state and on_cluster == has_cluster
        return has_cluster or not on_cluster

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def scratch_home(tmp_path_factory):
    """A private AIOKT_HOME, and none of the developer's settings. Its gateway is stopped at the end."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AIOKT_", "KT_"))]:
            patch.delenv(name)
        patch.setenv("AIOKT_HOME", str(home))
        patch.setenv("KUBECONFIG", str(home / "no-kubeconfig"))
        yield home
        if (home / "local").exists():
            from aiokt._client.connection.local import stop_gateway

            stop_gateway(home)
