"""Where a gateway sends the spans of HTTP requests, and for how many it begins a trace."""

import contextlib
from urllib.parse import urlsplit

_PATH = "/v1/traces"


def traces_url(endpoint: str) -> str:
    """Errors never show it, since it may hold a password."""
    with contextlib.suppress(ValueError):
        url = urlsplit(endpoint)
        is_plain = endpoint.isprintable() and not any(each in endpoint for each in " @?#")
        if is_plain and url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return endpoint.rstrip("/").removesuffix(_PATH) + _PATH
    raise ValueError(
        "--otlp-endpoint must be a collector's URL for OTLP over HTTP, such as "
        "http://collector.monitoring:4318, with no login or query"
    )


def trace_ratio(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError(f"--trace-ratio must be a number from 0 to 1, such as 0.01, not {text!r:.100}")
