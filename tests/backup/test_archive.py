import json
import zipfile
from pathlib import Path

import pytest

from aiokt._backup.archive import reading, writing
from aiokt.wire.errors import Error
from aiokt.wire.schema.backup import SavedSecret
from aiokt.wire.storage.blobs import digest_of

SAMPLE = Path(__file__).parents[1] / "formats/samples/1/backup.zip"
INDEX, SERVICE = "aiokt-backup.json", "services/greeter.json"


def contents(path):
    with reading(path) as backup:
        services = [backup.service(member) for member in backup.services]
        blobs = [blob.open("rb").read() for service in services for blob in backup.blobs(service).values()]
        return (
            backup.index,
            services,
            blobs,
            [*map(backup.jobs, backup.pages), *map(backup.secret, backup.secrets)],
        )


def repacked(path, change):
    with zipfile.ZipFile(SAMPLE) as sample, zipfile.ZipFile(path, "w") as archive:
        members = {name: sample.read(name) for name in sample.namelist()}
        change(members)
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def in_index(**fields):
    return lambda members: members.update({INDEX: json.dumps(json.loads(members[INDEX]) | fields)})


def with_a_later_option(members):
    members[SERVICE] = members[SERVICE].replace(b'"pod": {', b'"pod": {"hover": true, ')
    listed = json.loads(members[INDEX])["contents"] | {SERVICE: digest_of(members[SERVICE])}
    in_index(version="9.0", contents=listed)(members)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda members: members.pop(INDEX), "is not a backup: the archive has no aiokt-backup.json"),
        (lambda members: members.update({INDEX: "[]"}), "damaged: aiokt-backup.json names no format"),
        (in_index(format=2, version="9.0"), "has format 2, from aiokt 9.0. This aiokt reads 1: upgrade"),
        (in_index(contents={"batches/1": ""}), "batches/1 is of an unknown kind"),
        (with_a_later_option, "or needs aiokt 9.0, which wrote it: .* no field 'hover'"),
        (lambda members: members.pop("jobs/00000001.msgpack"), "jobs/00000001.msgpack is missing"),
        (lambda members: members.pop(next(iter(members))), r"blobs/\w+ is missing"),
        (lambda members: members.update({next(iter(members)): "x"}), r"blobs/\w+ has been changed"),
        (lambda members: members.update({SERVICE: members[SERVICE] + b" "}), "greeter.json has been changed"),
    ],
)
def test_another_file_is_refused_with_the_cause(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        contents(repacked(tmp_path / "backup.zip", change))


def test_one_that_another_tool_has_packed_again_is_the_same(tmp_path):
    extras = {"blobs/": "", "__MACOSX/._blobs": "x"}
    assert contents(repacked(tmp_path / "again.zip", lambda members: members.update(extras))) == contents(
        SAMPLE
    )


def test_no_cut_and_no_changed_byte_is_misread(tmp_path):
    whole, expected, path = SAMPLE.read_bytes(), contents(SAMPLE), tmp_path / "backup.zip"
    for length in range(0, len(whole), 29):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short" if length else "not a backup"):
            contents(path)
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x85]) + whole[place + 1 :])
        try:
            found = contents(path)
        except ValueError as error:
            assert str(error).startswith(str(path))
        else:
            assert found == expected  # a date, or the like


def test_a_backup_is_private_and_replaces_only_a_backup_and_only_when_whole(tmp_path):
    path, other = tmp_path / "backup.zip", tmp_path / "services.yaml"
    path.write_bytes(SAMPLE.read_bytes())
    other.write_text("services: {}")
    for pieces, error in (
        ([("0" * 64, 0, b"x", True)], Error),
        ([("0" * 64, 0, b"x", False)], KeyboardInterrupt),
    ):
        with pytest.raises(error), writing(path, "default") as writer:
            writer.add_pieces(pieces)
            raise KeyboardInterrupt
    for taken, namespace, cause in [
        (other, "default", "exists and is no backup"),
        (tmp_path, "default", "exists and is no backup"),
        (path, "ml", "is a backup of default"),
        (path, "default", "default is empty"),
    ]:
        with pytest.raises((ValueError, Error), match=cause), writing(taken, namespace):
            pass
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == (SAMPLE.read_bytes(), [path, other])
    with writing(path, "default") as writer:
        writer.add_secret(secret := SavedSecret("key", {"raw": b"\xff"}))
    assert (contents(path)[3], path.stat().st_mode & 0o777) == ([secret], 0o600)
