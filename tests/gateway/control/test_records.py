"""Which revisions a service's record keeps."""

from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt.wire.schema.status import Interface
from aiokt_gateway.control.records import KEPT_REVISIONS, Record


def test_failed_deploys_push_out_neither_the_serving_revision_nor_the_one_before():
    record, spec = Record.new(ephemeral=False), ServiceSpec(Code(Target("fn", "f")))
    for _ in range(2):
        record = record.with_candidate("model", spec, None).promoted(Interface(), 1)
    for _ in range(3 * KEPT_REVISIONS):
        record = record.with_candidate("model", spec, None)
        record = record.with_failure(record.candidate, "broken")
    assert (record.serving, record.previous().number, len(record.revisions)) == (2, 1, KEPT_REVISIONS + 2)
