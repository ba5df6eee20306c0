"""Showing the user's own records of level INFO, for as long as they have set up no logging.

The root logger keeps Python's own level and gets no handler: with one, `basicConfig` would do nothing.
"""

import itertools
import logging
import sys


class _UntouchedLevel(int):
    """Tells the level that no one has set from an equal one that the user has."""


_UNTOUCHED = _UntouchedLevel(logging.WARNING)
_effective_level = logging.Logger.getEffectiveLevel
_add_handler = logging.Logger.addHandler
_own_packages: set[str] = set()


def show_unconfigured_logging() -> None:
    if logging.lastResort is not None:
        logging.lastResort.setLevel(logging.INFO)
        logging.lastResort.setFormatter(logging.Formatter("%(asctime)s | %(levelname)s | %(message)s"))
    logging.root.setLevel(_UNTOUCHED)
    logging.Logger.getEffectiveLevel = _level_with_default  # type: ignore[method-assign]
    logging.Logger.addHandler = _add_handler_and_review  # type: ignore[method-assign]


def count_as_own(module: str) -> None:
    """The target's package is the user's code, also where the image has installed it."""
    _own_packages.add(module.partition(".")[0])


def _level_with_default(self: logging.Logger) -> int:
    level = _effective_level(self)
    if level is not _UNTOUCHED:
        return level
    return logging.WARNING if _is_set_up(self) or _is_of_a_library(self.name) else logging.INFO


def _is_of_a_library(name: str) -> bool:
    """Libraries count on INFO being hidden: httpx logs each URL there, with any key that it holds."""
    parts = name.split(".")
    modules = map(sys.modules.get, itertools.accumulate(parts, "{}.{}".format))  # a namespace has no file
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in modules)
    return parts[0] not in _own_packages and any(
        "/site-packages/" in file or "/dist-packages/" in file for file in files
    )


def _is_set_up(logger: logging.Logger | None) -> bool:
    while logger is not None:
        if any(not hasattr(handler, "_aiokt_implied") for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


def _add_handler_and_review(self: logging.Logger, hdlr: logging.Handler) -> None:
    caller = sys._getframe(1)
    outer = caller.f_back
    # `logging.info` and its like call `basicConfig` themselves, which is no choice of the user's.
    if caller.f_code.co_name == "basicConfig" and outer and outer.f_globals is vars(logging):
        vars(hdlr)["_aiokt_implied"] = True
    _add_handler(self, hdlr)
    self.setLevel(self.level)  # which drops the answers that loggers have cached
