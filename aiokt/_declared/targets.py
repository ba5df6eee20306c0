"""Importing the user's code from a reference such as `models.py:Embedder` or `shop.models:Embedder`."""

import ast
import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from aiokt._code.project import is_within, own_modules
from aiokt._declared.document import suggestion
from aiokt.wire.errors import StartupError

_OUR_PACKAGES = ("aiokt", "importlib", "_frozen_importlib", "_frozen_importlib_external")
_SCRIPT_ALIAS = "__aiokt_script__"


def split(reference: str) -> tuple[str, str | None]:
    """The file or module, and the name in it if there is one."""
    where, colon, name = reference.rpartition(":")
    return (where, name) if colon and "/" not in name else (reference, None)


def is_file(where: str) -> bool:
    return where.lower().endswith(".py") or os.sep in where


@contextlib.contextmanager
def imported(where: str) -> Iterator[ModuleType]:
    """Import a file or a module, and then forget it, so that each service is packaged as if it were alone."""
    root, name = _place(Path(where)) if is_file(where) else (Path.cwd(), where)
    with _importing_from(root):
        with _blaming_the_user(where, name):
            module = (
                _load_file(Path(where).resolve(), name) if is_file(where) else importlib.import_module(name)
            )
        yield module


def run_statements(script: Path, statements: list[ast.stmt]) -> None:
    """Run the start of a script, as if it were imported."""
    code = compile(ast.Module(statements, []), script, "exec")
    sys.modules[_SCRIPT_ALIAS] = module = ModuleType(_SCRIPT_ALIAS)
    module.__file__ = str(script.resolve())
    with _importing_from(script.resolve().parent), _blaming_the_user(str(script), _SCRIPT_ALIAS):
        exec(code, vars(module))


@contextlib.contextmanager
def _importing_from(root: Path) -> Iterator[None]:
    path_before, modules_before = sys.path.copy(), set(sys.modules)
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path[:] = path_before
        for loaded, file, _ in own_modules():
            if loaded not in modules_before and not _is_ours(loaded) and is_within(file, str(root)):
                del sys.modules[loaded]


def find(module: ModuleType, name: str, where: str) -> object:
    found: object = module
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ValueError(f"{where} has no {name!r}{suggestion(attribute, public)}")
        found = getattr(found, attribute)
    return found


def _place(file: Path) -> tuple[Path, str]:
    """The directory that a file is imported from, and its name there."""
    if not file.is_file():
        neighbours = [str(path) for path in file.parent.glob("*.py")]
        raise ValueError(f"there is no file {file}{suggestion(str(file), neighbours)}")
    file = file.resolve()
    root = next(parent for parent in file.parents if not (parent / "__init__.py").is_file())
    return root, ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _load_file(file: Path, name: str) -> ModuleType:
    found = importlib.util.find_spec(name) if file.stem.isidentifier() and name != "__main__" else None
    if found and found.origin == str(file):
        return importlib.import_module(name)
    # `import` cannot reach it, as with token.py or my-app.py, so workers too will load it by its path.
    spec = importlib.util.spec_from_file_location(_SCRIPT_ALIAS, file)
    if spec is None or spec.loader is None:
        raise ValueError(f"{file} is not a Python file")
    sys.modules[_SCRIPT_ALIAS] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _blaming_the_user(where: str, module: str) -> Iterator[None]:
    """Report a failed import as a worker would: with the user's frames, and none of ours."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the command's result
            yield
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ValueError(f"there is no file or module {where!r}") from None
        frames = error.__traceback__
        while frames and _is_ours(frames.tb_frame.f_globals.get("__name__", ""), "contextlib"):
            frames = frames.tb_next
        failure = StartupError(f"importing {where} raised {type(error).__name__}: {error}")
        failure.remote_traceback = "".join(traceback.format_exception(type(error), error, frames))
        raise failure from None


def _is_ours(module: str, *more: str) -> bool:
    return module.partition(".")[0] in (*_OUR_PACKAGES, *more)
