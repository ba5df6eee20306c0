"""Volumes, from the client and from a service."""

import json
import pickle
import random

import pytest

import aiokt as kt
from aiokt._resources.trees import BATCH_BYTES
from support.inspector import SCRATCH, deploy
from support.trees import read_tree, write_tree


def test_files_go_in_and_out_and_outlive_the_service(backend, tmp_path):
    files = {
        "a.txt": "uploaded",
        "données/ü.txt": "é",
        "big": random.Random(0).randbytes(3 * BATCH_BYTES).hex(),
    }
    service = deploy("storing", volumes=[SCRATCH])
    SCRATCH.upload(write_tree(tmp_path / "set", files), "inputs/")
    assert service.read_volume(SCRATCH.name, "inputs/set/a.txt") == "uploaded"
    service.write_scratch("inputs/set/result", "written")
    with pytest.raises(kt.Error, match=r"in use.*storing"):
        SCRATCH.delete()
    service.teardown()

    found = pickle.loads(pickle.dumps(kt.Volume.from_name(SCRATCH.name)))
    assert (found.size, found.mount_path) == ("100Mi", "/ktfs/contract-scratch")
    assert read_tree(found.download("inputs/set", tmp_path / "back")) == files | {"result": "written"}
    with pytest.raises(FileNotFoundError, match="absent"):
        found.download("absent", tmp_path / "absent")
    found.delete()
    assert not SCRATCH.exists()


def test_mistakes_are_named_and_create_nothing(backend, tmp_path):
    volume = kt.Volume("unmade", size=1)
    with pytest.raises(ValueError, match="relative to the volume's root"):
        volume.upload(__file__, "../outside")
    with pytest.raises(ValueError, match="relative to the volume's root"):
        volume.download("/etc", tmp_path)
    with pytest.raises(ValueError, match="relative to the volume's root"):
        volume.rm("a/../../outside")
    with pytest.raises(ValueError, match=r"delete\(\) removes all"):
        volume.rm("", recursive=True)
    with pytest.raises(FileNotFoundError, match="nothing"):
        volume.upload(tmp_path / "nothing")
    with pytest.raises(kt.Error, match="inside a service"):
        _ = volume.path
    with pytest.raises(kt.VolumeNotFound, match="unmade"):
        deploy("lacking", volumes=["unmade"])


def test_the_commands_take_a_volume_from_creation_to_deletion(command, tmp_path):
    command("volumes", "create", "by-hand", "--size", "50Mi", "--mount-path", "/data")
    [listed] = [
        each for each in json.loads(command("volumes", "list", "--json")) if each["name"] == "by-hand"
    ]
    assert (listed["size"], listed["mount_path"]) == ("50Mi", "/data")
    command("volumes", "upload", "by-hand", write_tree(tmp_path, {"note": "kept"}) / "note")
    command("volumes", "download", "by-hand", "note", tmp_path / "copy")
    assert (tmp_path / "copy").read_text() == "kept"
    command("volumes", "delete", "by-hand", "--yes")
    assert not kt.Volume("by-hand").exists()
