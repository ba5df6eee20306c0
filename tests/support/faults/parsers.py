"""What must hold for any bytes that reach our parsers, and sound inputs for a fuzzer to start from."""

import contextlib
import json
import os
import struct
from pathlib import Path

from aiokt.wire.calls.relay import Relay
from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.errors import Error, LimitExceeded, ProtocolError
from aiokt.wire.protocol import frames
from aiokt.wire.protocol.channel import Channel
from aiokt.wire.protocol.endpoints import Callee, Caller, ignore
from aiokt.wire.schema.checks import check_spec
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.storage.manifest import pack_manifest, parse_manifest
from aiokt_gateway.control.records import group_name
from support.wire import Pipe

_SAMPLES = Path(__file__).parents[2] / "formats" / "samples" / "1"
_SEPARATOR = b"\xc1\xfe"
_CHUNK = struct.pack("!cQQq", b"\xc1", 0, 1, -1) + b"data"


def channel(data):
    """Messages from both ends of a relay, in turn. Only a ProtocolError escapes, and no call is left open."""
    caller = Caller()
    callee = Callee(lambda side, frame: Relay(side, frame).forward(caller))
    ends = [Channel(callee, ignore), Channel(caller, ignore)]
    for end in ends:
        end.attach(Pipe())
    with contextlib.suppress(ProtocolError):
        for number, message in enumerate(data.split(_SEPARATOR)):
            ends[number % 2].receive(message)
            for end in ends:
                end.flush()
    for end in ends:
        end.close(Error("the session ended"))
    assert not caller.calls and not callee.calls


def manifest(data):
    """An accepted manifest stays in its directory, and means the same when written again."""
    try:
        entries = parse_manifest(data)
    except (ValueError, LimitExceeded):
        return
    for entry in entries:
        assert os.path.normpath(f"/project/{entry.path}") == f"/project/{entry.path}"
    assert parse_manifest(pack_manifest(entries)) == sorted(entries)


def spec(data):
    """An accepted spec can be stored, and is the same spec with the same pods when read back."""
    try:
        check_spec(accepted := dataclass_codec.load(ServiceSpec, plain.unpack(data)))
    except (ValueError, ProtocolError):
        return
    stored = dataclass_codec.load(
        ServiceSpec, json.loads(json.dumps(dataclass_codec.dump(accepted), allow_nan=False))
    )
    assert stored == accepted
    assert group_name("service", stored) == group_name("service", accepted)


def _conversations():
    call = [frames.CALL, 1, "service", "method", "id", {"codec": "json", "timeout": 1.5}, None]
    note, item = [frames.NOTE, 0, "topic", b"\x80"], [frames.ITEM, 1, b"x"]
    for turns in (
        ([call, note], [[frames.OPEN, 1], item, [frames.LOG, 1, "pod", b"line"], [frames.RESULT, 1, b"x"]]),
        ([call], [[frames.CREDIT, 1, 9000]], [[frames.BEGIN, 1, [4]], [frames.SHARE, 1, "ticket", [4]]]),
        ([call], [[frames.LANE, 1, 0, item]], [[frames.LANE, 1, 0, [frames.CREDIT, 0, 9000]]]),
        ([call, [frames.CANCEL, 1]], [[frames.ERROR, 1, False, b"\x80"]]),
    ):
        yield [[0, turn] for turn in turns]


def _as_messages(messages):
    return _SEPARATOR.join(map(plain.pack, messages if isinstance(messages, list) else [messages]))


def _as_json(document):
    return json.dumps(document, default=repr).encode()


def _specs():
    code = {"target": {"kind": "fn", "name": "f", "script": "a/b.py"}, "manifest": "0" * 64}
    steps = [
        {"kind": "pip", "arguments": ["numpy"]},
        {"kind": "copy", "manifest": "1" * 64, "destination": "data"},
    ]
    for rest in (
        {"replicas": 2, "serving": {"concurrency": 4, "balance": "round_robin", "drain_timeout": 1.5}},
        {"pod": {"cpus": "500m", "memory": "1Gi", "gpus": 1, "gpu_fraction": 0.5, "gpu_types": ["L4"]}},
        {"pod": {"tolerations": [{"key": "a/b", "operator": "Exists"}], "labels": {"a": "b"}}},
        {"pod": {"service_template": {"spec": {"a": [1, 2.5, None]}}, "annotations": {"a": "b"}}},
        {"pod": {"image": {"python": "3.12", "steps": steps}, "env": {"A": "b"}}},
        {"pod": {"secrets": [{"name": "a"}], "volumes": [{"name": "b", "mount_path": "/data"}]}},
        {"autoscaling": {"min_scale": 1, "max_scale": 3, "target": {"L4": 2.5}}},
        {"distribution": {"kind": "pytorch", "workers": 2, "quorum_timeout": 5.0}},
    ):
        yield {"code": code, **rest}


# For each check: sound documents, and how one becomes bytes.
DOCUMENTS = {
    channel: ([*_conversations()], _as_messages),
    manifest: ([json.loads((_SAMPLES / "manifest.json").read_bytes())], _as_json),
    spec: ([*_specs()], plain.pack),
}
SEEDS = {check: [*map(pack, documents)] for check, (documents, pack) in DOCUMENTS.items()}
SEEDS[channel].append(_SEPARATOR.join([*SEEDS[channel][1].split(_SEPARATOR)[:2], _CHUNK]))
