"""A cluster's gateway, as a process, while another has its data directory."""

import contextlib
import os
import socket
import subprocess

import pytest

from aiokt.wire.host.servers import clean_environment, command
from aiokt_gateway.store.lock import sole_use_of


@pytest.mark.parametrize("stopped", [False, True])
def test_a_second_gateway_waits_with_its_port_shut_and_can_be_stopped(tmp_path, stopped):
    with contextlib.ExitStack() as first, socket.create_server(("127.0.0.1", 0)) as its_port:
        first.enter_context(sole_use_of(tmp_path))
        options = f"--backend kubernetes --host 127.0.0.1 --port {its_port.getsockname()[1]} --data".split()
        second = subprocess.Popen(
            [*command("aiokt_gateway"), *options, tmp_path],
            env=clean_environment(),
            stderr=subprocess.PIPE,
            text=True,
        )
        with second, contextlib.ExitStack() as stack:
            stack.callback(second.kill)
            assert f"Waiting for the gateway that is using {tmp_path}" in second.stderr.readline()
            assert os.listdir(tmp_path) == ["gateway.lock"]
            if stopped:
                second.terminate()
                assert second.wait() == 0
            else:
                its_port.close()
                first.close()
                assert "runs in a pod of the cluster" in second.stderr.read()  # its next step
