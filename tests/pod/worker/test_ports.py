import socket
import tempfile

from aiokt_pod.worker.web.ports import claimed


def test_a_port_goes_to_one_claim_at_a_time_and_no_file_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with socket.socket() as silent:  # keeps other tests off the port, and does not listen
        silent.bind(("127.0.0.1", 0))
        wanted = silent.getsockname()[1]
        for _ in range(2):
            with claimed(wanted) as first:
                for _ in range(2):
                    with claimed(wanted) as other:
                        assert first == wanted != other
            assert not list(tmp_path.iterdir())
