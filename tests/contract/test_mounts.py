"""Mounts."""

import aiokt as kt
from support.inspector import deploy
from support.trees import write_tree


def test_every_replica_has_the_key_in_its_directory(backend, tmp_path):
    text = "weights " * 1_000_000
    kt.put("contract/mounted", write_tree(tmp_path, {"sub/model": text}), contents=True)
    service = deploy("mounting", mounts={"weights": "contract/mounted"}, replicas=2)
    assert [each == text for each in service.read.broadcast("weights/sub/model").values()] == [True, True]
    service.teardown()
    kt.rm("contract/mounted", recursive=True)
