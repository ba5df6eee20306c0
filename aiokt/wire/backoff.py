"""How long to pause before trying again."""

import random

THROTTLED_TIMEOUT = 60.0  # for how long a request to the API server is repeated while that answers 429


def backoff(failures: int, first: float, longest: float, *, factor: float = 2.0) -> float:
    """Seconds to pause after so many failures in a row: none after none, and then `first` and more.

    A pause is from half of its limit to all of it, so that those who failed together do not return together.
    """
    if failures <= 0:
        return 0.0
    return min(first * factor ** min(failures - 1, 200), longest) * random.uniform(0.5, 1)


def pause_when_throttled(failures: int, retry_after: str | None) -> float:
    """After a 429. Kubernetes gives `Retry-After` in whole seconds, and a proxy may give none."""
    asked = float(retry_after) if retry_after and retry_after.isdecimal() else 0.0
    return asked + backoff(failures, 0.25, 8.0)
