import pytest

from aiokt._cluster.manifests import enrolment
from aiokt._cluster.rights import lacking
from aiokt.wire.schema.cluster import NEEDED_RULES
from support.kube import FIRST_ROLE


def test_the_first_releases_role_has_all_that_is_needed():
    assert lacking(FIRST_ROLE, NEEDED_RULES) == []
    assert "update deployments" in lacking(FIRST_ROLE, enrolment("aiokt", "ml")[0]["rules"])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["watch", "list", "get"]}, []),
        ({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}, []),
        ({"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}, ["watch pods"]),
        ({"apiGroups": ["apps"], "resources": ["pods"], "verbs": ["*"]}, ["list pods", "watch pods"]),
        (
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["*"], "resourceNames": ["one"]},
            ["list pods", "watch pods"],
        ),
    ],
)
def test_rights_are_compared_by_what_they_allow(rule, expected):
    assert (
        lacking([rule], [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]) == expected
    )
