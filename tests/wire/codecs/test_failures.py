import asyncio
import dataclasses
import json
import pickle
import sys
import threading
import traceback

import msgpack
import pydantic
import pydantic_core
import pytest

from aiokt.wire import errors
from aiokt.wire.codecs.failures import http_failure, pack_failure, unpack_failure


class TwoArguments(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"{code}: {detail}")
        self.code, self.detail, self.lock = code, detail, threading.Lock()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    n: int


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError

    @property
    def status_code(self):
        raise RuntimeError


def packed(error, pod="pod-1"):
    def user_function():
        raise error

    try:
        user_function()
    except BaseException as caught:
        return pack_failure(caught, pod_name=pod, with_traceback=True)


def renamed(data, module):
    return msgpack.packb(msgpack.unpackb(data) | {"module": module})


def printed(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("cls", errors.BY_NAME.values())
def test_our_errors_pickle_and_travel(cls):
    error = cls(["10.0.0.1"]) if cls is errors.WorkerMembershipChanged else cls("why")
    for back in (pickle.loads(pickle.dumps(error)), unpack_failure(pack_failure(error))):
        assert (type(back), str(back), back.status_code) == (cls, str(error), error.status_code)
        assert vars(error).items() <= vars(back).items()
    assert printed(error).startswith(f"aiokt.{cls.__name__}: ")
    assert cls.__name__ in errors.__doc__


def test_our_errors_keep_their_details():
    back = unpack_failure(pack_failure(errors.PodTerminatedError("p", "OOMKilled", events=[{"a": 1}])))
    assert (back.pod_name, back.oom_killed, back.evicted, back.events) == ("p", True, False, [{"a": 1}])
    assert unpack_failure(pack_failure(errors.WorkerMembershipChanged(removed_ips=["a"]))).is_critical


@pytest.mark.parametrize(
    "error",
    [
        KeyError(("a", 1)),
        ValueError(),
        ValueError("\udcff"),
        ValueError(threading.Lock()),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("a.py", 1, 2, "x y")),
        json.JSONDecodeError("bad", "{", 1),
        TwoArguments(7, detail="no"),
        Frozen(1),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_arrives_as_itself(error):
    back = unpack_failure(packed(error))
    assert (type(back), str(back), back.pod_name) == (type(error), str(error), "pod-1")
    assert "in user_function" in back.remote_traceback and "in user_function" in printed(back)


def test_plain_attributes_causes_and_notes():
    error = TwoArguments(7, detail=("a", 1))
    error.__cause__ = OSError("the cause")
    error.add_note("a note")
    back = unpack_failure(packed(error))
    assert (back.code, back.detail, back.__notes__, hasattr(back, "lock")) == (7, ("a", 1), ["a note"], False)
    assert "OSError: the cause" in back.remote_traceback


def test_an_exception_in_an_attribute_arrives_as_itself():
    error = TwoArguments(7, detail=FileNotFoundError(2, "No such file", "a.txt"))
    error.detail.outer = error
    back = unpack_failure(packed(error))
    assert (type(back.detail), back.detail.filename, back.detail.outer.code) == (
        FileNotFoundError,
        "a.txt",
        7,
    )


def test_many_held_exceptions_stay_within_the_size_of_a_failure():
    error = ValueError("outer")
    vars(error).update({f"{n:0300}": error if n % 2 else KeyError("x" * n) for n in range(1000)})
    data = packed(error)
    assert len(data) < 200_000 and str(unpack_failure(data)) == "outer"


def test_a_message_made_from_an_attribute_that_cannot_travel():
    class Busy(Exception):
        def __str__(self):
            return f"locked: {self.lock.locked()}"

    error = Busy()
    error.lock = threading.Lock()
    back = unpack_failure(packed(error))
    assert isinstance(back, Busy) and str(back) == "locked: False"


def test_our_leading_frames_are_dropped():
    worker = {"__name__": "aiokt_pod.worker"}
    exec("def run_call(f):\n try: f()\n except Exception as error: return error", worker)
    text = unpack_failure(
        pack_failure(worker["run_call"](lambda: 1 / 0), with_traceback=True)
    ).remote_traceback
    assert "<lambda>" in text and "in run_call" not in text


@pytest.mark.parametrize(
    "cls",
    [SystemExit, KeyboardInterrupt, asyncio.CancelledError, GeneratorExit, StopIteration, StopAsyncIteration],
)
def test_what_would_stop_the_caller_is_a_remote_error(cls):
    back = unpack_failure(packed(cls(3)))
    assert (type(back), str(back)) == (errors.RemoteError, f"{cls.__name__}: 3")


def test_an_unknown_class_is_not_imported_and_survives_another_hop():
    first = unpack_failure(renamed(packed(TwoArguments(7, detail="no")), "this"))
    assert (type(first), str(first), first.code) == (errors.RemoteError, "TwoArguments: 7: no", 7)
    assert "this" not in sys.modules
    passed_on = packed(first, pod="pod-2")
    second = unpack_failure(passed_on)
    assert (str(second), second.pod_name) == (str(first), "pod-1")
    assert second.remote_traceback.startswith(first.remote_traceback)
    assert type(unpack_failure(renamed(passed_on, __name__))) is TwoArguments


def test_groups():
    group = BaseExceptionGroup("many", [SystemExit(1), ExceptionGroup("inner", [KeyError("k")])])
    back = unpack_failure(packed(group))
    assert (type(back), back.message) == (ExceptionGroup, "many")
    assert type(back.exceptions[0]) is errors.RemoteError
    assert back.subgroup(KeyError).exceptions[0].exceptions[0].args == ("k",)


def test_size_is_bounded():
    def huge():
        error = ValueError("start" + "é" * 100_000 + "end")
        vars(error).update({f"a{n}": "x" * 1000 for n in range(300)})
        return error

    for error in (huge(), ExceptionGroup("x" * 10**6, [huge()] * 120)):
        data = packed(error)
        assert len(data) < 210_000 and type(unpack_failure(data)) is type(error)
    assert str(unpack_failure(packed(huge()))).endswith("éend")


def test_packing_never_raises():
    assert "Unprintable" in str(unpack_failure(packed(Unprintable())))


@pytest.mark.parametrize("data", [b"", b"\xc1", b"\x80", b"\x01", pack_failure(ValueError())[:-3]])
def test_malformed_failures(data):
    assert type(unpack_failure(data)) is errors.ProtocolError
    assert http_failure(data)[0] == 502


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (errors.AuthError("no", status_code=403), 403),
        (errors.ServiceNotFound(), 404),
        (AssertionError(), 422),
        (ValueError(), 400),
        (FileNotFoundError(), 404),
        (PermissionError(), 403),
        (NotImplementedError(), 501),
        (TimeoutError(), 504),
        (OSError(), 500),
    ],
)
def test_http_status(error, status):
    assert http_failure(pack_failure(error))[0] == status


def test_http_body():
    error = TwoArguments(7, detail=("a", 1))
    error.record = Frozen(1)
    body = json.loads(http_failure(packed(error))[1])
    assert "in user_function" in body.pop("traceback")
    assert body == {
        "error_type": "TwoArguments",
        "message": "7: ('a', 1)",
        "pod_name": "pod-1",
        "state": {"code": 7, "detail": ["a", 1]},
    }


class Order(pydantic.BaseModel):
    count: int
    sizes: list[pydantic.PositiveInt]
    name: str
    code: int

    @pydantic.field_validator("name")
    @classmethod
    def named(cls, name):
        raise ValueError("no {braces}")

    @pydantic.field_validator("code")
    @classmethod
    def coded(cls, code):
        raise pydantic_core.PydanticCustomError("odd", "{code} is odd", {"code": code})


class Hidden(pydantic.BaseModel, hide_input_in_errors=True):
    pin: int


def raised(function, *args, **kwargs):
    with pytest.raises(pydantic.ValidationError) as caught:
        function(*args, **kwargs)
    return caught.value


@pytest.mark.parametrize(
    "error",
    [
        raised(Order, count="x", sizes=[1, 0], name="", code=3),
        raised(Order.model_validate_json, '{"sizes": {}}'),
        raised(Order.model_validate_json, "{"),
        raised(Hidden, pin="secret"),
    ],
)
def test_a_validation_error_keeps_its_class_text_and_faults(error):
    back = unpack_failure(packed(unpack_failure(packed(error))))
    assert (type(back), str(back), back.json()) == (type(error), str(error), error.json())
    assert back.pod_name == "pod-1" and "user_function" in printed(back)


@pytest.mark.parametrize("given", [threading.Lock(), "x" * 100_000], ids=["lock", "big"])
def test_a_validation_error_whose_input_cannot_travel(given):
    error = raised(Order, count=given)
    back = unpack_failure(packed(error))
    assert isinstance(back, pydantic.ValidationError) and str(back) == str(error)
    assert back.errors(include_input=False) == error.errors(include_input=False)


def test_a_validation_error_with_very_many_faults_stays_small():
    data = packed(raised(Order, sizes=[0] * 20_000))
    assert len(data) < 200_000 and str(unpack_failure(data)).startswith("20003 validation errors")


@pytest.mark.parametrize(
    "error",
    [
        pydantic_core.PydanticCustomError("odd", "{n} is odd", {"n": 1}),
        pydantic_core.PydanticKnownError("int_type"),
        pydantic_core.PydanticSerializationError("why"),
        pydantic_core.SchemaError("why"),
    ],
)
def test_an_exception_with_a_native_constructor(error):
    back = unpack_failure(packed(error))
    assert (type(back), str(back)) == (type(error), str(error))
