import pytest


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty directory for a project, with a home of its own beside it."""
    monkeypatch.setenv("AIOKT_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("KT_RSYNC_FILTERS", raising=False)
    (tmp_path / "project").mkdir()
    return tmp_path.resolve() / "project"
