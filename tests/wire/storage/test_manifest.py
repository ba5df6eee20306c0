import json
import os

import pytest

from aiokt.wire.errors import LimitExceeded
from aiokt.wire.storage.manifest import MAX_FILES, MAX_TOTAL_BYTES, Entry, pack_manifest, parse_manifest

DIGEST = "ab" * 32


def manifest(*rows):
    return json.dumps({"version": 1, "files": rows}).encode()


def test_any_name_comes_back_and_order_does_not_matter():
    names = ["a", "b/..c", "données/日本.py", os.fsdecode(b"caf\xe9"), "back\\slash", "new\nline"]
    entries = [Entry(name, DIGEST, size, size % 2 == 0) for size, name in enumerate(names)]
    assert pack_manifest(entries) == pack_manifest(reversed(entries))
    assert parse_manifest(pack_manifest(entries)) == sorted(entries)


def test_the_stored_format_stays():
    stored = b'{"version":1,"files":[["bin/run","%s",3,true]]}' % DIGEST.encode()
    assert (
        pack_manifest(parse_manifest(stored)) == stored == pack_manifest([Entry("bin/run", DIGEST, 3, True)])
    )


@pytest.mark.parametrize(
    ("paths", "problem"),
    [
        (["../a"], "leaves its directory"),
        (["a/../../b"], "leaves its directory"),
        (["/a"], "is absolute"),
        (["a\0"], "NUL"),
        ([""], "empty"),
        (["a//b"], "empty"),
        (["./a"], "empty or '.'"),
        (["a", "a"], "twice"),
        (["a/b/c", "a"], "both a file and a directory"),
        (["\ud800"], "not a file name"),
        (["\udcc3\udca9"], "not a file name"),
        (["a" * 5000], "longer than"),
    ],
)
def test_bad_paths(paths, problem):
    with pytest.raises(ValueError, match=problem):
        parse_manifest(manifest(*([path, DIGEST, 1, False] for path in paths)))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\xff", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must be an object"),
        (b'{"version": 2}', "upgrade"),
        (manifest(["a", DIGEST.upper(), 1, False]), "not a digest"),
        (manifest(["a", DIGEST + "\n", 1, False]), "not a digest"),
        (manifest(["a", DIGEST, -1, False]), "must be"),
        (manifest(None), "must be"),
    ],
    ids=range(8),
)
def test_malformed(data, problem):
    with pytest.raises(ValueError, match=problem):
        parse_manifest(data)


def test_limits():
    with pytest.raises(LimitExceeded, match="200,000 files"):
        parse_manifest(manifest(*[0] * (MAX_FILES + 1)))
    with pytest.raises(LimitExceeded, match="GiB"):
        parse_manifest(manifest(["a", DIGEST, MAX_TOTAL_BYTES, False], ["b", DIGEST, 1, False]))
