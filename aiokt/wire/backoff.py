"""How long to pause before trying again."""

import random


def backoff(failures: int, first: float, longest: float, *, factor: float = 2.0) -> float:
    """Seconds to pause after so many failures in a row: none after none, and then `first` and more.

    A pause is from half of its limit to all of it, so that those who failed together do not return together.
    """
    if failures <= 0:
        return 0.0
    return min(first * factor ** min(failures - 1, 200), longest) * random.uniform(0.5, 1)
