"""Amounts in Kubernetes' notation, such as "500m", "2Gi" and "1e9"."""

import re
from fractions import Fraction

_SUFFIXES = {
    "": Fraction(1),
    **{suffix: Fraction(1, 1000**power) for power, suffix in enumerate("mun", 1)},
    **{suffix: Fraction(1000**power) for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Fraction(1024**power) for power, suffix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(r"\+?(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE]([+-]?\d{1,2})|([a-zA-Z]*))", re.ASCII)


def parse_quantity(text: str) -> float:
    """The amount in cores or bytes. Negative ones are refused, since no resource can be."""
    match = _QUANTITY.fullmatch(text) if isinstance(text, str) else None
    if not match or (match[3] or "") not in _SUFFIXES:
        raise ValueError(f"{text!r:.80} is not a quantity such as '2', '500m', '512Mi' or '4G'")
    return float(Fraction(match[1]) * Fraction(10) ** int(match[2] or 0) * _SUFFIXES[match[3] or ""])
