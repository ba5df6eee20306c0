import sys
import threading

import pytest

from aiokt.wire.codecs.targets import dump_target, load_target
from aiokt.wire.errors import SerializationError, VersionMismatchError


def test_closures_load_and_unpicklable_ones_say_why():
    step, lock = 2, threading.Lock()
    assert load_target(dump_target(lambda x: x + step))(1) == 3
    with pytest.raises(SerializationError, match="<lambda> -> lock"):
        dump_target(lambda: lock)


def test_another_python_is_refused_naming_both():
    ours = f"3.{sys.version_info.minor}"
    with pytest.raises(VersionMismatchError, match=rf"Python 3\.9, .* Python {ours}"):
        load_target(dump_target(lambda: 1).replace(ours.encode(), b"3.9", 1))
