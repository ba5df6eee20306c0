"""Systems and builds of Python that lack something."""

import os
import sys

import pytest

from aiokt._client.connection.local import stop_gateway
from support.callers import python

ON_WINDOWS = """
import sys
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "pwd", "resource", "termios", "tty"]))
"""

LARGE_VALUE = """
import os, pathlib
import aiokt as kt, numpy

def is_shared(array):
    return "memfd:aiokt" in pathlib.Path("/proc/self/maps").read_text(), int(array.sum())

if __name__ == "__main__":
    import psutil
    from aiokt.wire.host.home import LocalHome

    remote = kt.fn(is_shared).to(kt.Compute(cpus="10m"))
    gateway = psutil.Process(LocalHome(pathlib.Path(os.environ["AIOKT_HOME"])).gateway().pid)
    servers = [gateway, *gateway.children(recursive=True)]
    told = {server.environ().get("AIOKT_SHARED_MEMORY") for server in servers}
    print(*remote(numpy.ones(2**20)), *told)
"""


@pytest.mark.parametrize("statement", ["import aiokt", "import aiokt.testing", "from aiokt.cli import main"])
def test_windows_is_told_to_use_wsl(tmp_path, statement):
    done = python(tmp_path, ON_WINDOWS + statement, check=False)
    assert done.stderr.splitlines()[-1].startswith(
        "ImportError: aiokt needs Linux or macOS. On Windows, use WSL"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(("setting", "shared"), [("1", True), ("0", False)])
def test_shared_memory_follows_its_setting_in_every_process(tmp_path, setting, shared):
    variables = {"AIOKT_HOME": str(tmp_path / "home"), "AIOKT_SHARED_MEMORY": setting}
    try:
        shown = python(tmp_path, LARGE_VALUE, env=os.environ | variables).stdout
    finally:
        stop_gateway(tmp_path / "home")
    assert shown == f"{shared} {2**20} {setting}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_python_built_for_old_systems_shares_memory_and_sees_exits(tmp_path):
    source = """
        import asyncio, os, subprocess
        for name in "memfd_create", "pidfd_open":
            vars(os).pop(name, None)
        from aiokt.wire.host.processes import Process
        from aiokt.wire.host.shared_memory import SharedCopy, claim

        copy = SharedCopy([memoryview(b"value")])
        assert claim(copy.ticket, [5]) == [b"value"]
        assert not os.get_inheritable(int(copy.ticket.split(":")[1]))
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            process = Process.of(child.pid)
            assert not process.wait(0.01)
            child.stdin.close()
            asyncio.run(process.exited())
            assert not process.alive()
    """
    python(tmp_path, source)
