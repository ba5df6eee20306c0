import ast
import collections
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_class_name_has_two_meanings():
    homes = collections.defaultdict(list)
    for folder in "aiokt", "gateway", "pod_server":
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.parse(path.read_bytes()).body:
                if isinstance(node, ast.ClassDef):
                    homes[node.name].append(path.relative_to(ROOT).as_posix())
    assert "Compute" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
