"""Which forms of a guard keep a script's main part from running."""

import sys

import pytest

from aiokt.wire.hooks import MAIN_ALIAS
from aiokt_pod.worker.script import run_script


@pytest.mark.parametrize(
    ("guard", "name"),
    [
        ("if __name__ == '__main__': fail()", "__main__"),
        ("if '__main__' == __name__ and True: fail()", "__main__"),
        ("if __name__ in {'__main__', '__mp_main__'}: fail()", "__main__"),
        ("def main():\n if __name__ != '__main__': return\n fail()\nmain()", "__main__"),
        ("match __name__:\n case '__main__': fail()", "__main__"),
        ("if __name__.endswith('__main__'): fail()", MAIN_ALIAS),
        ("if Model.__module__ == '__main__': fail()", MAIN_ALIAS),
        ("quiet = __name__ != '__main__'\nif __name__.endswith('__main__'): fail()", MAIN_ALIAS),
        ("if __name__ == '__main__': fail()\nif globals()['__name__'] == '__main__': fail()", MAIN_ALIAS),
        ("if __name__ == '__main__': fail()\nlevels = {'__main__': 'INFO'}", "__main__"),
    ],
)
def test_a_script_is_named_main_if_its_guard_can_be_closed(tmp_path, monkeypatch, guard, name):
    for each in "__main__", "__mp_main__", MAIN_ALIAS:
        monkeypatch.setitem(sys.modules, each, None)
    (path := tmp_path / "script.py").write_text(f"class Model: pass\nseen = __name__\n{guard}")
    script = run_script(str(path), None)
    assert (script.seen, script.Model.__module__) == (name, name)
    assert sys.modules[MAIN_ALIAS] is sys.modules["__main__"] is script
