"""The fuzzers' checks without atheris: every odd value, in every place of every sound document."""

import functools
import math

import pytest

from support.faults.parsers import DOCUMENTS

DEEP = functools.reduce(lambda inner, _: [inner], range(495), [])
ODD = [None, True, 0, -1, 2**64 - 1, 0.0, math.nan, math.inf, "", "..", "/", "\0", "\ud800", "x" * 5000]
ODD += [b"", b"x", [], [[]], [None], {}, {"": {}}, DEEP]


def variants(document):
    yield from ODD
    if isinstance(document, dict):
        for key, value in document.items():
            yield {other: kept for other, kept in document.items() if other != key}
            yield from (document | {key: variant} for variant in variants(value))
    elif isinstance(document, list):
        for index, value in enumerate(document):
            before, after = document[:index], document[index + 1 :]
            yield from ([*before, *after], [*before, value, value, *after])
            yield from ([*before, variant, *after] for variant in variants(value))


@pytest.mark.parametrize("check", DOCUMENTS, ids=lambda check: check.__name__)
def test_odd_values_are_refused_or_survive(check):
    documents, pack = DOCUMENTS[check]
    for document in documents:
        for variant in document, *variants(document):
            check(pack(variant))
