"""Service specs as lines that people read, and what differs between two."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.spec import Mount, ServiceSpec

_DIGESTS = ("manifest", "init_args", "pickled")
_SHORT_DIGEST = 12
# How the start of a key reads in the terms of a services file. The first that matches counts.
_WORDING = {
    r"code\.target\.(name|qualname)$": "target",
    r"code\.target\.script$": "file",
    r"code\.target\.pickled$": "pickled target",
    r"code\.target\.": "",
    r"code\.manifest$": "project files",
    r"code\.import_paths$": "sys.path",
    r"code\.init_codec$": "serialization of init_args",
    r"code\.argv$": "sys.argv",
    r"code\.": "",
    r"pod\.image\.steps(\[\d+\])\.manifest$": r"image.steps\1.files",
    r"pod\.image\.steps(\[\d+\])\.nonce$": r"image.steps\1.force",
    r"pod\.image\b": "image",
    r"pod\.env\b": "compute.env_vars",
    r"pod\.gpu_types$": "compute.gpu_type",
    r"pod\.gpu_fraction$": "compute.gpus",
    r"pod\b": "compute",
    r"(launch_timeout|inactivity_ttl|allowed_serialization)$": r"compute.\1",
    r"mounts\b": "compute.mounts",
    r"autoscaling\.scale_to_zero_retention$": "autoscale.scale_to_zero_pod_retention_period",
    r"autoscaling\b": "autoscale",
    r"distribution\.kind$": "distribute.distribution_type",
    r"distribution\b": "distribute",
    r"owner$": "declared by",
}


@dataclass(frozen=True)
class Change:
    key: str
    old: str | None  # None: the default
    new: str | None


def flatten(spec: ServiceSpec) -> dict[str, str]:
    """Each field that is not at its default, under a dotted key."""
    mounts = {f"mounts.{each.path}": _mounted(each) for each in spec.mounts}
    return dict(_leaves("", dataclass_codec.dump(replace(spec, mounts=())))) | mounts


def _mounted(mount: Mount) -> str:
    return f"{mount.source} ({mount.version[:_SHORT_DIGEST]})" if mount.version else mount.source


def changes(old: ServiceSpec | None, new: ServiceSpec) -> list[Change]:
    before, after = flatten(old) if old else {}, flatten(new)
    keys = (key for key in after | before if before.get(key) != after.get(key))
    return [Change(key, before.get(key), after.get(key)) for key in keys]


def worded(key: str) -> str:
    """A key as the user would write it. JSON output keeps the spec's own, which programs read."""
    for pattern, wording in _WORDING.items():
        if found := re.match(pattern, key):
            return found.expand(wording) + key[found.end() :]
    return key


def _leaves(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}" if key else name, item)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(f"{key}[{index}]", item)
    elif isinstance(value, str) and value:
        is_digest = key.startswith(("code.", "pod.image.steps")) and key.rpartition(".")[2] in _DIGESTS
        yield key, value[:_SHORT_DIGEST] if is_digest else value
    else:
        yield key, json.dumps(value, ensure_ascii=False)
