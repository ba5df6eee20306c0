"""How the gateway's pod installs itself, which needs no cluster."""

import pytest

from aiokt._cluster.bootstrap import kept


def test_the_pod_keeps_what_it_installed_until_the_content_changes(tmp_path):
    def interrupted(directory):
        (directory / "half").touch()
        raise OSError

    with pytest.raises(OSError):
        kept(tmp_path, b"1", interrupted)
    first = kept(tmp_path, b"1", lambda directory: (directory / "whole").touch())
    assert [path.name for path in kept(tmp_path, b"1", interrupted).iterdir()] == ["whole"]
    second = kept(tmp_path, b"2", lambda directory: None)
    assert second != first and list(tmp_path.iterdir()) == [second]
