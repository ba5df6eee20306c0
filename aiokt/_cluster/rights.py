"""Which rights a Role lacks. No I/O."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

_PARTS = ("apiGroups", "resources", "verbs")


def lacking(granted: Iterable[Mapping[str, Any]], wanted: Iterable[Mapping[str, Any]]) -> list[str]:
    """Each as "verb resource". How rights are split into rules makes no difference, nor do further ones."""
    whole = [rule for rule in granted if not rule.get("resourceNames")]

    def is_granted(*right: str) -> bool:
        return any(
            all({word, "*"} & set(rule.get(part) or ()) for part, word in zip(_PARTS, right, strict=True))
            for rule in whole
        )

    return [
        f"{verb} {resource}"
        for rule in wanted
        for group, resource, verb in product(*(rule[part] for part in _PARTS))
        if not is_granted(group, resource, verb)
    ]
