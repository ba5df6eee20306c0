"""The steps of an image, each adding a layer to what the workers will get."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import StartupError
from aiokt.wire.schema.spec import ImageSpec, ImageStep
from aiokt.wire.storage.blobs import BlobStore
from aiokt_pod.code.checkout import unpack
from aiokt_pod.image import commands, environments
from aiokt_pod.image.layers import in_thread, layer_path, making

_VARIABLE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)\})", re.ASCII)
_PASSWORD = re.compile(r"(?<=://)[^/\s@]+@")
_TEMPORARY = ("/tmp", os.environ.get("TMPDIR") or "/tmp")
# These would send an install somewhere other than the layer.
_REDIRECTS = (
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_ROOT",
    "PIP_PYTHON",
    "UV_SYSTEM_PYTHON",
    "UV_PROJECT_ENVIRONMENT",
)
# A restarted container keeps the cache, but loses whatever else its commands wrote.
_INCARNATION = os.urandom(8).hex()


@dataclass(frozen=True)
class Built:
    python: str
    env: dict[str, str]  # the workers' whole environment
    path: tuple[str, ...] = ()  # import paths, to go before the interpreter's own
    overlay: Path | None = None  # files for the working directory


def expand(text: str, env: dict[str, str]) -> str:
    """`$NAME` and `${NAME}` become their values, or nothing if unset, and `$$` a dollar sign."""
    return _VARIABLE.sub(lambda match: env.get(name, "") if (name := match[1] or match[2]) else "$", text)


class Builder:
    def __init__(
        self,
        image: ImageSpec,
        python: str,
        env: dict[str, str],
        local: bool,
        blobs: BlobStore,
        cache: Path,
        output: Callable[[str], None],
        spare_pip: Path | None,
    ) -> None:
        self._spare_pip = spare_pip
        self._image, self._local, self._blobs, self._cache, self._output = image, local, blobs, cache, output
        self._python = python
        self._env = dict(env)
        self._path: list[Path] = []
        self._overlay: Path | None = None
        self._sites: list[Path] = []  # of every environment so far, topmost first
        self._below: list[Path] = []  # those of the topmost alone, which leads to the rest
        self._key = ""

    async def run(self) -> Built:
        if wanted := self._image.python_path:
            await self._choose_python(wanted)
        for number, step in enumerate(self._image.steps, 1):
            self._mix(dataclass_codec.dump(step))
            if step.kind == "env":
                for name, value in step.env.items():
                    self._env[name] = expand(value, self._env)
                self._mix([self._env[name] for name in step.env])
                continue
            what = f"Image step {number} ({_describe(step)})"
            await (self._command(step, what) if step.kind in ("pip", "bash") else self._files(step, what))
        return Built(self._python, self._env, tuple(map(str, self._path)), self._overlay)

    async def _choose_python(self, wanted: str) -> None:
        if self._local:
            self._output(f"python_path={wanted!r} does not apply locally: workers use {self._python}")
        elif found := await in_thread(_which, wanted, self._env):
            self._python = found
            self._prepend("PATH", Path(found).parent)
        else:
            raise StartupError(f"python_path={wanted!r} is not a program in this image")

    async def _files(self, step: ImageStep, what: str) -> None:
        assert step.manifest
        destination = step.destination or "."
        if step.kind == "copy" and os.path.isabs(destination):
            self._output(what)
            await in_thread(self._copy_outside, step.manifest, destination, what)
            return
        async with self._layer(what) as (layer, fresh):
            files = layer / "files"
            if fresh:
                if step.kind == "copy":
                    await in_thread(self._carry_overlay, files, os.link)
                await in_thread(unpack, self._blobs, step.manifest, files / destination.lstrip("/"))
        if step.kind == "copy":
            self._overlay = files
        else:
            for root in ("", *step.arguments):
                self._add_import_path(files / root.lstrip("/"))

    def _copy_outside(self, manifest: str, destination: str, what: str) -> None:
        advice = "Copy to a path under '~/', the working directory"
        temporary = (Path(place).resolve() for place in _TEMPORARY)
        if self._local and not any(map(Path(destination).resolve().is_relative_to, temporary)):
            raise StartupError(f"{what} would change this machine's own files. {advice}")
        try:
            unpack(self._blobs, manifest, destination)
        except OSError as error:
            raise StartupError(f"{what} failed: {error}. {advice}") from None

    async def _command(self, step: ImageStep, what: str) -> None:
        if not self._below:
            version, self._below = await in_thread(environments.inspect, self._python, self._env)
            self._sites = list(self._below)
            installed = await in_thread(environments.distributions, self._sites)
            self._mix([self._python, version, sorted(map(str, installed.values()))])
        script = "\n".join(step.arguments) if step.kind == "bash" else self._image.install_cmd
        if script:
            named = [self._env.get(name) for name in re.findall(r"\$\{?(\w+)", script)]
            self._mix([script, named, self._local or _INCARNATION])
        async with self._layer(what) as (layer, fresh):
            venv, lower_python = layer / "venv", self._python
            self._python = str(venv / "bin" / "python")
            self._env["VIRTUAL_ENV"] = str(venv)
            self._prepend("PATH", venv / "bin")
            if step.kind == "bash":
                if fresh:
                    await in_thread(self._carry_overlay, layer / "files", shutil.copy2)
                self._overlay = layer / "files"
            if fresh:
                await self._execute(step, script, what, venv, lower_python)
        self._below = [await in_thread(environments.site_of, venv)]
        self._sites[:0] = self._below
        self._add_import_path(self._below[0])

    async def _execute(self, step: ImageStep, script: str | None, what: str, venv: Path, below: str) -> None:
        env = {name: value for name, value in self._env.items() if name not in _REDIRECTS} | {
            "UV_PYTHON": self._python,
            "PIP_USER": "0",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PYTHONUNBUFFERED": "1",
        }
        uv, bash = [await in_thread(_which, name, env) for name in ("uv", "bash")]
        has_pip = await in_thread(lambda: any((site / "pip").is_dir() for site in self._sites))
        pip = [self._python, "-m", "pip"] if has_pip or not uv else [uv, "pip"]
        if not (has_pip or uv) and self._spare_pip and await in_thread(self._spare_pip.exists):
            # Ubuntu's Python has no ensurepip either.
            has_pip, pip = True, [self._python, str(self._spare_pip / "pip")]
        await in_thread(environments.create, venv, below, self._below, env, pip)

        async def run(*words: str) -> None:
            await commands.run(words, what, env=env, cwd=self._overlay or venv.parent, output=self._output)

        if script:
            line = script if step.kind == "bash" else f"{script} {shlex.join(step.arguments)}"
            await run(bash or "/bin/sh", "-c", line)
        elif uv:
            site = await in_thread(environments.site_of, venv)
            await in_thread(environments.add_stand_ins, site, self._sites)
            await run(uv, "pip", "install", *step.arguments)
            await in_thread(environments.remove_stand_ins, site)
        else:
            if not has_pip:
                await run(self._python, "-m", "ensurepip")
            await run(*pip, "install", *step.arguments)

    @contextlib.asynccontextmanager
    async def _layer(self, what: str) -> AsyncIterator[tuple[Path, bool]]:
        layer = layer_path(self._cache, self._key)
        async with making(layer, lambda: self._output(f"{what}: waiting for another replica")) as fresh:
            self._output(what if fresh else f"{what}: cached")
            yield layer, fresh

    def _carry_overlay(self, files: Path, copy: Callable[[str, str], object]) -> None:
        if self._overlay:
            shutil.copytree(self._overlay, files, symlinks=True, copy_function=copy)
        files.mkdir(exist_ok=True)

    def _add_import_path(self, path: Path) -> None:
        self._path.insert(0, path)
        self._prepend("PYTHONPATH", path)  # for scripts of lower layers, such as torchrun

    def _prepend(self, variable: str, path: Path) -> None:
        rest = self._env.get(variable, os.defpath if variable == "PATH" else "")
        self._env[variable] = os.pathsep.join(filter(None, [str(path), rest]))

    def _mix(self, facts: object) -> None:
        self._key = hashlib.sha256(json.dumps([self._key, facts]).encode()).hexdigest()


def _which(program: str, env: dict[str, str]) -> str | None:
    return shutil.which(program, path=env.get("PATH", os.defpath))


def _describe(step: ImageStep) -> str:
    if step.kind == "pip":
        text = f"pip install {' '.join(step.arguments)}"
    elif step.kind == "bash":
        text = " ".join("\n".join(step.arguments).split())
    else:
        text = f"copy to {step.destination}" if step.kind == "copy" else f"sync_package {step.destination}"
    text = _PASSWORD.sub("***@", text.removesuffix(" .") if step.kind == "package" else text)
    return text if len(text) <= 200 else f"{text[:197]}..."
