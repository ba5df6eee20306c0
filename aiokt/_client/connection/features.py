"""Refusing what a gateway of an earlier release would ignore, or refuse in words of no help."""

from collections.abc import Mapping
from typing import Any

from aiokt.wire.errors import VersionMismatchError


def require_feature(welcome: Mapping[str, Any], feature: str, use: str) -> None:
    """`feature` is its name in the gateway's welcome, and `use` what the user knows it as."""
    if feature not in welcome:
        raise VersionMismatchError(
            f"this gateway is of an earlier release, which has no {use}. "
            "`kt install` upgrades a cluster's. A local one is replaced after `kt local stop`"
        )
