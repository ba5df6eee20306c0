"""Running the user's script as `__main__`, all but what its guard holds."""

import ast
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from aiokt.wire.hooks import MAIN_ALIAS


def run_script(path: str, real_name: str | None) -> ModuleType:
    """What the script defines belongs to `__main__`, so its pickles and loggers are as in plain Python."""
    tree = ast.parse(Path(path).read_bytes(), path)
    guarded = _close_guards(tree) and not _has_open_guard(tree)
    # With no guard that we can see, a library may hold one, and goes by the module's name.
    module = ModuleType("__main__" if guarded else MAIN_ALIAS)
    module.__file__ = path
    module.__loader__ = importlib.machinery.SourceFileLoader(module.__name__, path)
    if real_name:  # it ran with -m, and may use relative imports
        module.__spec__ = importlib.util.spec_from_file_location(real_name, path)
        if package := real_name.rpartition(".")[0]:
            module.__package__ = package
            importlib.import_module(package)
    # Stored pickles may name the alias, and those from multiprocessing's children name `__mp_main__`.
    sys.modules[MAIN_ALIAS] = sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def _close_guards(tree: ast.Module) -> bool:
    """Have each test of `__name__` against "__main__" see the alias. Gives whether there is one."""
    found = False
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and _is_guard([node.left, *node.comparators], [node]):
            node.left, *node.comparators = map(_aliased, [node.left, *node.comparators])
            found = True
        elif isinstance(node, ast.Match) and _is_guard([node.subject], [case.pattern for case in node.cases]):
            node.subject = _aliased(node.subject)
            found = True
    return found


def _has_open_guard(tree: ast.Module) -> bool:
    """One that is left after `_close_guards`, such as `if __name__.endswith("__main__")`."""
    tests = (node.test for node in ast.walk(tree) if isinstance(node, ast.If))
    return any(_holds(test, "__main__") and not _holds(test, MAIN_ALIAS) for test in tests)


def _is_guard(tested: list[ast.expr], against: list[ast.AST]) -> bool:
    return any(map(_is_name, tested)) and any(_holds(each, "__main__") for each in against)


def _holds(node: ast.AST, text: str) -> bool:
    return any(isinstance(part, ast.Constant) and part.value == text for part in ast.walk(node))


def _is_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id == "__name__"


def _aliased(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Constant(MAIN_ALIAS), node) if _is_name(node) else node
