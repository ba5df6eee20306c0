"""Service specs as lines that people read, and what differs between two."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.spec import ServiceSpec

_DIGESTS = ("manifest", "init_args", "pickled")
_SHORT_DIGEST = 12


@dataclass(frozen=True)
class Change:
    key: str
    old: str | None  # None: the default
    new: str | None


def flatten(spec: ServiceSpec) -> dict[str, str]:
    """Each field that is not at its default, under a dotted key."""
    return dict(_leaves("", dataclass_codec.dump(spec)))


def changes(old: ServiceSpec | None, new: ServiceSpec) -> list[Change]:
    before, after = flatten(old) if old else {}, flatten(new)
    keys = (key for key in after | before if before.get(key) != after.get(key))
    return [Change(key, before.get(key), after.get(key)) for key in keys]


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
