"""The edit loop on both backends: a preloaded library, an instance that is kept, and a pool."""

import sys

import pytest

import aiokt as kt
from aiokt._declared import targets
from support.callers import small
from support.trees import write_tree

pytestmark = pytest.mark.usefixtures("backend")

SOURCE = """
import os, sys
WAS_PRELOADED = "colorsys" in sys.modules
from edition import NUMBER

class Model:
    def __init__(self):
        self.mark = os.urandom(8).hex()

    def look(self):
        return NUMBER, self.mark, WAS_PRELOADED

def scaled(x):
    return x * NUMBER
"""


@pytest.fixture
def edition(tmp_path, monkeypatch):
    """Saves the project with that number in its helper, and imports it."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def save(number):
        write_tree(
            tmp_path, {"requirements.txt": "", "edited.py": SOURCE, "edition.py": f"NUMBER = {number}"}
        )
        return targets.imported(str(tmp_path / "edited.py"))

    return save


def test_an_instance_is_kept_and_a_fresh_one_has_its_library_already(edition):
    compute, seen = small().serving(preload=["colorsys"]), []
    for number, keep_state in (1, False), (20, True), (300, False):
        with edition(number) as module:
            model = kt.cls(module.Model).to(compute, keep_state=keep_state)
        seen.append(model.look())
    first, kept, fresh = seen
    assert kept[:2] == (20, first[1])
    assert fresh[0] == 300 and fresh[1] != first[1] and fresh[2]
    model.teardown()


def test_a_pool_runs_each_version_as_it_was_sent(edition):
    pool, handles = kt.pool("workers").to(small()), []
    for number in 1, 20:
        with edition(number) as module:
            handles.append(remote := pool.fn(module.scaled))
            assert remote(2) == 2 * number
    assert [remote.spawn(3).result() for remote in handles] == [3, 60]
    pool.teardown()
