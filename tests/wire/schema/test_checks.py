import dataclasses

import pytest

from aiokt.wire.schema import spec
from aiokt.wire.schema.checks import check_spec

CODE = spec.Code(spec.Target("fn", "f", module="m", qualname="f"))


@pytest.mark.parametrize(
    "change",
    [
        {"replicas": 10**6},
        {"launch_timeout": float("inf")},
        {"serialization": "pickle"},
        {"code": spec.Code(CODE.target, manifest="../../token")},
        {"pod": spec.PodSpec(volumes=(spec.VolumeRef("../up", "/data"),))},
        {"pod": spec.PodSpec(secrets=(spec.SecretRef("a", mount_path="~/../x"),))},
        {"pod": spec.PodSpec(image=spec.ImageSpec(steps=(spec.ImageStep("copy"),)))},
        {
            "pod": spec.PodSpec(
                image=spec.ImageSpec(steps=(spec.ImageStep("package", (), {}, "0" * 64, "../x"),))
            )
        },
    ],
)
def test_a_spec_from_elsewhere_is_checked_too(change):
    check_spec(sound := spec.ServiceSpec(CODE))
    with pytest.raises(ValueError, match=r"must be|not a digest"):
        check_spec(dataclasses.replace(sound, **change))
