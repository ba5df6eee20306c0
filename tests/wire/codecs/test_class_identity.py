"""A script's or a notebook's classes, between two real processes."""

import subprocess
import sys

import pytest

WORKER = """
import importlib.util, pickle, sys
from aiokt.wire import codecs, hooks
from aiokt.wire.codecs import failures
from aiokt.wire.codecs.targets import load_target

class Point: "The worker's own, which must not be taken for the user's."

source, calls = pickle.load(sys.stdin.buffer)
if isinstance(source, bytes):
    target = load_target(source)
else:
    spec = importlib.util.spec_from_file_location(hooks.MAIN_ALIAS, source)
    script = sys.modules[hooks.MAIN_ALIAS] = sys.modules["__main__"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    target = script.target
replies = []
for codec, payload in calls:
    args, kwargs = codecs.decode_call(payload, codec)
    try:
        replies.append(codecs.encode(target(*args, **kwargs), codec))
    except Exception as error:
        replies.append(failures.pack_failure(error, with_traceback=True))
sys.stdout.buffer.write(pickle.dumps(replies))
"""

SCRIPT = """
from __future__ import annotations
import dataclasses, enum, pickle, subprocess, sys, threading, typing
import pydantic

LOCK = threading.Lock()

@dataclasses.dataclass
class Point:
    x: int
    def double(self): return self.x * 2

    @dataclasses.dataclass
    class Inner:
        y: int

@dataclasses.dataclass
class OnlyDeclared:
    z: int

class Color(enum.Enum):
    RED = 1

class Pair(typing.NamedTuple):
    left: int

class Model(pydantic.BaseModel):
    point: Point

class Refused(Exception):
    def __init__(self, *, why):
        super().__init__(why)
        self.why = why

class Locking:
    def use(self): return LOCK

def target(values, declared: OnlyDeclared | None = None):
    if values is None:
        raise Refused(why="no")
    assert [type(value) for value in values[:5]] == [Point, Point.Inner, Color, Pair, Model]
    return values

if __name__ == "__main__":
    from aiokt.wire import codecs
    from aiokt.wire.codecs import failures
    from aiokt.wire.codecs.targets import dump_target

    class CallerOnly(Point): pass

    from_file = sys.argv[1] == "script"
    values, method = [Point(1), Point.Inner(2), Color.RED, Pair(3), Model(point=Point(4))], Point.double
    more = [CallerOnly(5), Refused(why="a value")]
    calls = [
        ("msgpack", (values, OnlyDeclared(1))),
        ("pickle", (values + more,)),
        ("pickle", (values + [Locking()] * from_file,)),
        ("msgpack", (None,)),
    ]
    request = [(codec, codecs.encode_call(args, {}, codec)) for codec, args in calls]
    request = pickle.dumps((__file__ if from_file else dump_target(target), request))
    replies = pickle.loads(subprocess.check_output([sys.executable, "-c", sys.argv[2]], input=request))
    for (codec, args), reply in zip(calls[:3], replies):
        back = codecs.decode(reply, codec)
        assert isinstance(back, list), back
        assert back[:5] == values and list(map(type, back)) == list(map(type, args[0])), back
    assert codecs.decode(replies[1], "pickle")[-1].why == "a value"
    assert Point.double is method
    error = failures.unpack_failure(replies[3])
    assert type(error) is Refused and error.why == "no" and "__aiokt_main__" not in error.remote_traceback
"""


@pytest.mark.parametrize("kind", ["script", "notebook"])
def test_classes_are_the_same_on_both_sides(kind, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    subprocess.run([sys.executable, script, kind, WORKER], check=True)
