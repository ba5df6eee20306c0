from pathlib import Path

from aiokt._client.calls.fingerprint import fingerprint


class Opaque:
    pass


def of(*args, **kwargs):
    return fingerprint(args, kwargs)


def test_what_varies_between_processes_makes_no_difference():
    text = "shared " * 3
    assert list({0, 8}) != list({8, 0})
    assert of({0, 8}, {"a": 1, "b": 2}, [text, text], x=Opaque(), y=float("nan")) == of(
        {8, 0}, {"b": 2, "a": 1.0}, (text, "shared " * 3), y=float("nan"), x=Opaque()
    )


def test_plain_data_that_differs_does():
    values = [None, 0, False, 0.5, "0", b"0", "\udcff", [], [[]], [1, 2], [2, 1], {1: 2}, {2: 1}, 10**5000]
    values += [Path("a"), Path("b"), [Opaque(), 1], [Opaque(), 2]]
    assert len({of(value) for value in values} | {of(a=1), of(b=1)}) == len(values) + 2


def test_a_value_that_holds_itself_or_is_vast_has_none():
    circle = []
    circle += [circle, circle]
    assert of(circle) is of(list(range(10**5))) is None
