"""Reading the list of enrolled namespaces, which an administrator may edit by hand."""

import pytest

from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt_gateway.backends.kubernetes import enrolment


def test_the_enrolment_reads_as_people_save_it():
    text = (
        '\ufeff{\r\n\t"format": 1, "namespaces": {"a": null, "b": {"pull_secrets": ["x"], "later": 1}}}\r\n'
    )
    assert enrolment.parse(text) == {"a": NamespaceDefaults(), "b": NamespaceDefaults(["x"])}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format": 2, "namespaces": {}}',
        '{"format": 1, "namespaces": {"a": {"allow_host_access": "no"}}}',
    ],
)
def test_a_bad_enrolment_is_refused(text):
    with pytest.raises(ValueError):
        enrolment.parse(text)
