"""`--quick` runs the files whose tests start no process, since starting them is where the time goes.

That is read off a file's text, its folder's conftest.py and the support modules that they import, so a new
test needs no mark.
"""

import functools
import re
from pathlib import Path

SUPPORT = Path(__file__).parent
# A client starts the local gateway by itself.
STARTS_A_PROCESS = re.compile(
    r"subprocess|\bfork\(|AsyncClient|default_client|\.(to|to_async|deploy)\(|LocalBackend|mark\.cluster"
)
IMPORT = re.compile(r"^\s*from (support[\w.]*) import (?:\(([^)]*)\)|(.*))", re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the files whose tests start no process")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.match("test_*.py") and not is_quick(collection_path):
        return True
    return None


def is_quick(file):
    folders = [folder for folder in file.parents if SUPPORT.parent in folder.parents]
    pending, seen = {file, *(folder / "conftest.py" for folder in folders)}, set()
    while pending:
        seen.add(file := pending.pop())
        if STARTS_A_PROCESS.search(_text(file)):
            return False
        pending |= set(_support_files(_text(file))) - seen
    return True


def _support_files(text):
    for module, *names in IMPORT.findall(text):
        path = SUPPORT.parent.joinpath(*module.split("."))
        yield path.with_suffix(".py")
        yield from (path / f"{name}.py" for name in re.findall(r"\w+", " ".join(names)))


@functools.cache
def _text(file):
    return file.read_text() if file.is_file() else ""
