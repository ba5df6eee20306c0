"""What `import aiokt` offers, what it loads, and what a type checker makes of it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import aiokt as kt
from aiokt.wire.errors import BY_NAME
from support.callers import python


def test_every_public_name_is_there_and_seen_by_type_checkers():
    imports = [node for node in ast.walk(ast.parse(Path(kt.__file__).read_text())) if hasattr(node, "module")]
    seen = {alias.name for node in imports for alias in node.names}
    assert set(kt.__all__) == {*BY_NAME, *kt._HOMES, *kt._MODULES} <= seen
    assert [name for name in kt.__all__ if not hasattr(kt, name)] == []
    assert not hasattr(kt, "Computer")


def test_the_first_handle_imports_nothing_on_the_event_loop(tmp_path):
    source = """
        import asyncio, sys
        import aiokt as kt

        async def main():
            before = set(sys.modules)
            kt.fn(main), kt.cls(dict), kt.pool("p"), kt.Compute(cpus=1, image=kt.Image())
            print(sorted(set(sys.modules) - before))

        asyncio.run(main())
        """
    assert python(tmp_path, source).stdout == "[]\n"


def test_importing_decorating_and_making_handles_load_no_library(tmp_path):
    source = """
        import sys
        before = set(sys.modules)
        import aiokt as kt

        @kt.compute(cpus=1)
        @kt.autoscale(max_scale=2)
        class Model:
            @kt.batched(max_size=2)
            async def predict(self, xs): ...

        kt.context(), kt.fn(len), kt.cls(Model)
        print(sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
        """
    assert python(tmp_path, source).stdout == "['aiokt']\n"


@pytest.mark.timeout(400)
def test_a_type_checker_sees_parameters_and_results(tmp_path):
    (tmp_path / "user.py").write_text(
        """
from collections.abc import AsyncIterator
from typing import assert_type
import aiokt as kt

def size(text: str) -> int: return len(text)
async def half(x: int) -> float: return x / 2
async def words(text: str) -> AsyncIterator[str]: yield text

async def main(compute: kt.Compute) -> None:
    remote = await kt.fn(size).to_async(compute)
    assert_type(await remote("a"), int)
    assert_type(await remote.options(timeout=1)("a"), int)
    assert_type(await remote.broadcast("a"), dict[str, int])
    await remote.teardown()
    assert_type(kt.fn(half).to(compute)(1), float)
    async with kt.fn(words).ephemeral(compute) as streamer:
        async for word in streamer("a"):
            assert_type(word, str)
    model = await kt.Cls.from_name_async("model")
    await model.predict(1)
    await model.predict.map([1], concurrency=2)
    # Strict mode fails on an `ignore` that hides no error.
    await remote(1)  # type: ignore
    remote.options(timeot=1)  # type: ignore
    kt.Computer  # type: ignore
"""
    )
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=silent",
        "--no-site-packages",
        "user.py",
    ]
    environment = {"MYPYPATH": str(Path(kt.__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
