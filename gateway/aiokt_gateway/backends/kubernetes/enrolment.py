"""Reading which namespaces an administrator has enrolled, and with what defaults."""

import json

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.cluster import CONFIG_FORMAT, NamespaceDefaults
from aiokt.wire.schema.routes import normal_host


def parse(text: str) -> dict[str, NamespaceDefaults]:
    """Raises ValueError. Fields that only a later release knows are passed over."""
    config = json.loads(text.removeprefix("\ufeff"))
    if not isinstance(config, dict) or config.get("format") != CONFIG_FORMAT:
        raise ValueError(f'this gateway reads an object with "format": {CONFIG_FORMAT}')
    namespaces = config.get("namespaces")
    if not isinstance(namespaces, dict):
        raise ValueError('"namespaces" must be an object')
    return {
        name: dataclass_codec.load(NamespaceDefaults, value or {}, strict=False)
        for name, value in namespaces.items()
    }


def granted_hosts(enrolled: dict[str, NamespaceDefaults]) -> dict[str, str]:
    """With the namespace of each. Where an edit by hand has given one to two, the first by name has it."""
    return {
        normal_host(host): name for name in sorted(enrolled, reverse=True) for host in enrolled[name].hosts
    }
