"""Rates, as people write them: "100/s"."""

import re

_SECONDS = {"s": 1.0, "m": 60.0, "h": 3600.0}
_RATE = re.compile(r"([1-9][0-9]{0,5})/([smh])")


def parse_rate(text: object, what: str = "rate_limit") -> tuple[int, float]:
    """So many, in so many seconds."""
    if not (isinstance(text, str) and (match := _RATE.fullmatch(text))):
        raise ValueError(
            f"{what} must be a whole number from 1 to 999999 for each second, minute or hour, "
            f"such as '100/s', '30/m' or '1000/h', not {text!r:.100}"
        )
    return int(match[1]), _SECONDS[match[2]]
