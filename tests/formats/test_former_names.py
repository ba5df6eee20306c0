"""Values that the first release wrote name our classes and functions by the modules that they had then."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import aiokt as kt
from aiokt._resources.transfer import VolumeFiles
from aiokt.wire import codecs
from aiokt.wire.codecs.targets import load_target
from aiokt.wire.schema.spec import Serving
from aiokt.wire.schema.status import MethodInfo
from support import public_values

pytestmark = pytest.mark.anyio

SAMPLES = Path(__file__).with_name("samples") / "1" / "values"


def records():
    return public_values.records() | {"method": MethodInfo(streams=True), "serving": Serving(concurrency=2)}


def modules_named_in(document):
    return set(re.findall(rb"aiokt(?:\.[a-z_]+)+", document))


@pytest.mark.parametrize(
    ("file", "load"),
    [("plain.pickle", pickle.loads), ("codec.pickle", lambda data: codecs.decode(data, "pickle"))],
)
def test_a_stored_pickle_opens(file, load):
    values = load((SAMPLES / file).read_bytes())
    assert {name: values[name] for name in records()} == records()
    assert len(values["names"]) > 50
    assert values["names"] == {name: getattr(kt, name) for name in values["names"]}
    assert values["compute"]._settings.spec() == public_values.compute()._settings.spec()
    assert values["compute"].image._package() == public_values.compute().image._package()
    assert values["gang"].replicas == kt.Compute().distribute("pytorch", workers=2).replicas
    assert (type(values["handle"]), values["handle"].name) == (kt.Fn, "measure")
    assert values["map"].__func__ is kt.Fn.map
    assert values["client"]._locator == kt.AsyncClient("https://gateway.example.com", "token")._locator
    assert values["local"]._locator._locator._home.root.parent == Path("/home/ada/.aiokt")
    assert (type(values["job"]), values["job"].id) == (kt.Job, "j1")
    assert (type(values["error"]), str(values["error"])) == (kt.CallTimeout, "late")
    assert values["files"] is VolumeFiles


def test_plain_pickle_needs_no_import_of_aiokt_first():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['line'].text)"
    data = (SAMPLES / "plain.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", program], input=data) == b"text\n"


def test_stored_records_open():
    values = codecs.decode((SAMPLES / "codec.msgpack").read_bytes(), "msgpack")
    assert values.pop("handle").name == "measure"
    assert values == records()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a target by value holds one Python's bytecode")
async def test_a_stored_target_runs():
    model = load_target((SAMPLES / "target-3.11").read_bytes())()
    assert await model.predict("text") == kt.LogLine("text", "measure", 0.0)
    assert await model.load("small") == "SMALL"


@pytest.mark.parametrize("codec", ["msgpack", "pickle"])
def test_new_values_name_only_modules_that_the_first_release_has(codec):
    values = records()
    if codec == "pickle":
        values |= {"compute": public_values.compute(), "names": [kt.fn, kt.Cls, kt.Job, kt.CallLost]}
    document = codecs.encode(values, codec, inline=True)
    known = modules_named_in((SAMPLES / "codec.pickle").read_bytes())
    assert b"aiokt.wire.status" in modules_named_in(document) <= known
    assert b"MethodInfo" not in document
    assert codecs.decode(document, codec)["status"] == values["status"]
