"""Our default level gives way to any set-up of the user's."""

import subprocess
import sys

import pytest

LOGGING = """
import logging.config
from aiokt_pod.worker.log_defaults import count_as_own, show_unconfigured_logging
show_unconfigured_logging()
log = logging.getLogger("mine.inner")
log.isEnabledFor(logging.INFO)  # which the logger remembers
{}
log.debug("=debug"), log.info("=info"), log.warning("=warning")
"""
BY_DICT = "{'version': 1, 'disable_existing_loggers': False, 'root': {'handlers': ['h']}, 'handlers': %s}"


@pytest.mark.parametrize(
    ("set_up", "lowest"),
    [
        ("", "info"),
        ("logging.getLogger('library').addHandler(logging.NullHandler())", "info"),
        ("logging.warning('which calls basicConfig')", "info"),
        ("import msgpack; log = logging.getLogger('msgpack.inner')", "warning"),
        ("import msgpack; log = logging.getLogger('msgpack'); logging.root.setLevel('INFO')", "info"),
        ("import msgpack; log = logging.getLogger('msgpack'); count_as_own('msgpack.ext')", "info"),
        ("logging.basicConfig()", "warning"),
        ("logging.basicConfig(level='INFO')", "info"),
        ("logging.root.setLevel('WARNING')", "warning"),
        ("logging.getLogger('mine').addHandler(logging.StreamHandler())", "warning"),
        ("log.addHandler(logging.StreamHandler()); logging.root.setLevel('DEBUG')", "debug"),
        (f"logging.config.dictConfig({BY_DICT % {'h': {'class': 'logging.StreamHandler'}}})", "warning"),
    ],
)
def test_the_lowest_level_that_is_shown(set_up, lowest):
    done = subprocess.run([sys.executable, "-c", LOGGING.format(set_up)], capture_output=True, text=True)
    assert done.stderr.split("=")[1].split()[0] == lowest
