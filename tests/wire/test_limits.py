"""Each limit that can be reached cheaply is accepted, and one more is refused."""

import functools
import os
import pickle

import numpy
import pytest

import aiokt as kt
from aiokt.wire import codecs
from aiokt.wire.calls import credit, job_values
from aiokt.wire.protocol import frames
from aiokt.wire.schema import rules
from aiokt.wire.storage import manifest

BUFFER = bytes(64 * 1024)


def nested(levels, wrap):
    return functools.reduce(lambda held, _: wrap(held), range(levels), 1)


def send_buffers(count, codec):
    view = pickle.PickleBuffer if codec == "pickle" else memoryview
    payload = codecs.encode_call([[view(BUFFER) for _ in range(count)]], {}, codec)
    credit.check_size(payload)
    assert frames._sizes_fault([len(part) for part in payload]) is None


def send_call(*, text=1, options=0):
    frame = [frames.CALL, 1, "s" * text, "", "", {chr(0x100 + n): 1 for n in range(options)}, None]
    if fault := frames._call_fault(frame):
        raise kt.ProtocolError(fault)


LIMITS = {
    "buffers in msgpack": (16_384, lambda n: send_buffers(n, "msgpack")),
    "buffers in pickle": (16_384, lambda n: send_buffers(n, "pickle")),
    "nested result": (100, lambda n: codecs.encode(nested(n, lambda held: [held]), "msgpack")),
    "nested table": (
        100,
        lambda n: codecs.encode(nested(n - 2, lambda held: [held] if held != 1 else [[[1]] * 8]), "msgpack"),
    ),
    "nested argument": (100, lambda n: codecs.encode_call([nested(n, lambda held: (held,))], {}, "msgpack")),
    "nested keyword": (
        100,
        lambda n: codecs.encode_call([], {"a": nested(n, lambda held: {"b": held})}, "json"),
    ),
    "a call's text": (8192, lambda n: send_call(text=n)),
    "a call's options": (32, lambda n: send_call(options=n)),
    "a job's value": (16 << 20, lambda n: job_values.check_value("arguments", n)),
    "concurrency": (1_000_000, lambda n: kt.Compute().serving(concurrency=n)),
    "max_queued": (1_000_000, lambda n: kt.Compute().serving(max_queued=n)),
    "replicas": (1000, lambda n: kt.Compute(replicas=n)),
    "max_scale": (1000, lambda n: kt.Compute().autoscale(max_scale=n)),
    "workers": (1000, lambda n: kt.Compute().distribute(workers=n)),
    "processes": (256, lambda n: kt.Compute().serving(num_proc=n)),
    "image steps": (200, lambda n: kt.Compute(image=kt.Image().run_bash(["true"] * n))),
    "template": (100, lambda n: kt.Compute(service_template=nested(n, lambda held: {"a": held}))),
    "files": (200_000, lambda n: manifest.check_limits(n, 0)),
    "bytes of files": (32 << 30, lambda n: manifest.check_limits(0, n)),
    "secret": (1_000_000, lambda n: rules.check_secret({"key": bytes(n - len("key"))}, "/secret")),
}


@pytest.mark.parametrize("name", LIMITS)
def test_from_both_sides(name):
    limit, use = LIMITS[name]
    use(limit)
    with pytest.raises((kt.LimitExceeded, kt.SerializationError, kt.ProtocolError, ValueError)):
        use(limit + 1)


@pytest.mark.parametrize("codec", ["msgpack", "pickle"])
def test_the_buffer_that_has_no_part_arrives_in_the_document(codec, monkeypatch):
    monkeypatch.setattr("aiokt.wire.codecs.parts.MAX_PARTS", 2)
    first, last = os.urandom(len(BUFFER)), os.urandom(len(BUFFER))
    for value in [first, last], [first, bytearray(last)], [first, numpy.frombuffer(last, "u1")]:
        payload = codecs.encode(value, codec)
        assert len(payload) == 2 and list(map(bytes, codecs.decode(payload, codec))) == [first, last]
