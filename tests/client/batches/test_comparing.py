import collections
import dataclasses
import datetime
import decimal
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from aiokt._client.batches.comparing import is_same_input
from aiokt.wire.codecs import decode, encode

SOURCE = """
import dataclasses, numpy

class Plain:
    def __init__(self, words):
        self.words, self.itself, self.others = set(words), self, {Bare(), Bare()}

class Bare:
    pass

@dataclasses.dataclass
class Row:
    tags: frozenset
    vector: object

words = {"alpha", "beta", "gamma", "delta", "epsilon"}
value = [
    words, dict.fromkeys(words), Plain(words), Row(frozenset(words), numpy.array([1.0, float("nan")])),
    lambda word: word in {"a", "b", "c"}, float("nan"), numpy.array([words], object), Plain,
]
from aiokt.wire.codecs import encode
print(encode(value, "pickle", inline=True).hex())
"""


class Plain:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Stamped:
    value: int
    made: int = dataclasses.field(compare=False)


def test_one_program_gives_the_same_inputs_in_every_process():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", SOURCE], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    )
    assert first != second
    assert is_same_input(*(decode(bytes.fromhex(each), "pickle") for each in (first, second)))


def test_a_class_has_a_say_in_what_is_equal():
    assert is_same_input([Stamped(1, made=1)], [Stamped(1, made=2)])


@pytest.mark.parametrize(
    "make",
    [
        *(int, float, str, bytes, bytearray, Plain, decimal.Decimal, np.float32, datetime.timedelta),
        *(lambda n: {n}, lambda n: {"a": [n]}, lambda n: [n, 3 - n], lambda n: collections.deque([n])),
        *(lambda n: np.full(2000, n), lambda n: np.zeros((n, 2 // n)), lambda n: np.array([Plain(n)])),
        *(lambda n: pathlib.Path(str(n)), lambda n: Stamped(n, 0), lambda n: (int, str)[n - 1], range),
    ],
)
def test_a_difference_is_found_wherever_it_is(make):
    one, again, two = (decode(encode(make(number), "pickle"), "pickle") for number in (1, 1, 2))
    assert is_same_input(one, again) and not is_same_input(one, two)
