"""Which revisions a service's record keeps."""

from dataclasses import replace

import pytest

from aiokt.wire.schema.spec import Code, ServiceSpec, Serving, Target
from aiokt.wire.schema.status import Interface
from aiokt_gateway.control.records import KEPT_REVISIONS, Record, Revision
from support.groups import group


def test_failed_deploys_push_out_neither_the_serving_revision_nor_the_one_before():
    record, spec = Record.new(ephemeral=False), ServiceSpec(Code(Target("fn", "f")))
    for _ in range(2):
        record = record.with_candidate("model", spec, None).promoted(Interface(), 1)
    for _ in range(3 * KEPT_REVISIONS):
        record = record.with_candidate("model", spec, None)
        record = record.with_failure(record.candidate, "broken")
    assert (record.serving, record.previous().number, len(record.revisions)) == (2, 1, KEPT_REVISIONS + 2)


@pytest.mark.parametrize(
    ("own", "gang", "expected"),
    [
        (Serving(), False, Serving(max_surge=0, max_unavailable=2)),
        (Serving(max_surge=1), False, Serving(max_surge=1)),
        (Serving(update="blue_green"), False, Serving(update="blue_green")),
        (Serving(), True, Serving()),
    ],
)
def test_a_rollback_with_no_pace_of_its_own_takes_the_serving_revisions(own, gang, expected):
    earlier = Revision(1, "u", "g", replace(group(gang=gang).spec, serving=own), 0)
    serving = Revision(2, "v", "h", replace(group().spec, serving=Serving(max_surge=0, max_unavailable=2)), 0)
    assert earlier.spec_to_return_from(serving) == replace(earlier.spec, serving=expected)
