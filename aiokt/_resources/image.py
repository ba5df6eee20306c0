"""`kt.Image`: a container image, and the steps that a pod runs on top of it."""

import importlib.util
import os
import posixpath
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from aiokt._resources import values
from aiokt._resources.requirements import pip_arguments
from aiokt.wire.schema.checks import check_image
from aiokt.wire.schema.rules import require
from aiokt.wire.schema.spec import ImageSpec, ImageStep

if TYPE_CHECKING:
    from aiokt.wire.storage.blobs import FileSource

Blobs = dict[str, "FileSource | bytes"]

_NO_MANIFEST = "0" * 64  # until a deploy reads the files


class _Step(NamedTuple):
    step: ImageStep
    force: bool = False
    source: Path | None = None
    filter_options: str | None = None


class Image:
    """Where a service's code runs. Steps chain, run in order and are cached by their content."""

    def __init__(
        self,
        name: str | None = None,
        image_id: str | None = None,
        python_path: str | None = None,
        install_cmd: str | None = None,
    ) -> None:
        self.name = name
        given = {"image_id": image_id, "python_path": python_path, "install_cmd": install_cmd}
        self.image_id, self.python_path, self.install_cmd = (
            None if value is None else values.text(value, what) for what, value in given.items()
        )
        self._steps: tuple[_Step, ...] = ()
        check_image(self._outline())

    def __repr__(self) -> str:
        return f"Image(name={self.name!r}, image_id={self.image_id!r}, steps={len(self._steps)})"

    def from_docker(self, image_id: str) -> Self:
        """Start from this container image, which needs Python 3.11 or later."""
        check_image(ImageSpec(values.text(image_id, "image_id")))
        self.image_id = image_id
        return self

    def pip_install(self, reqs: str | Iterable[str], force: bool = False) -> Self:
        """Install requirements. An item is a line of a requirements file, or several. No shell reads it."""
        words = pip_arguments(values.texts(reqs, "reqs"))
        return self._add(ImageStep("pip", tuple(words)), force) if words else self

    def run_bash(self, command: str | Iterable[str], force: bool = False) -> Self:
        """Run a shell command in the working directory. `force` runs it at every deploy."""
        for each in values.texts(command, "command"):
            self._add(ImageStep("bash", (each,)), force)
        return self

    def set_env_vars(self, env_vars: values.Scalars) -> Self:
        """Set variables for later steps and for the service. `$NAME` and `${NAME}` expand in the pod."""
        return self._add(ImageStep("env", env=values.scalars(env_vars, "env_vars")))

    def copy(
        self,
        source: str | os.PathLike[str],
        dest: str | None = None,
        contents: bool = False,
        filter_options: str | None = None,
        force: bool = False,
    ) -> Self:
        """Copy a file or folder into the directory `dest`, or with `contents` only what the folder holds.

        `~/`, like a relative path, is the service's working directory.
        """
        path = Path(os.path.abspath(os.path.expanduser(given := values.text(source, "source"))))
        directory = re.sub(r"^~(/+|$)", "", values.text(dest or "", "dest"))
        require(".." not in directory.split("/"), f"dest must have no '..', unlike {dest!r}")
        if not path.exists():
            raise FileNotFoundError(f"cannot copy {path}: there is no such file or directory")
        if path.is_dir() and not (contents or given.endswith("/")):
            directory = posixpath.join(directory, path.name)
        if filter_options:
            from aiokt._code.ignore import parse_filter_options

            parse_filter_options(filter_options)
        step = ImageStep("copy", manifest=_NO_MANIFEST, destination=posixpath.normpath(directory))
        return self._add(step, force, path, filter_options)

    rsync = copy

    def sync_package(self, package: str | os.PathLike[str], force: bool = False) -> Self:
        """Make a package on this machine importable, given its import name or its directory."""
        path = _find_package(values.text(package, "package"))
        is_project = path.is_dir() and not (path / "__init__.py").exists() and _is_path(os.fspath(package))
        step = ImageStep(
            "package",
            ("src",) if is_project and (path / "src").is_dir() else (),  # further import paths
            manifest=_NO_MANIFEST,
            destination=path.name if path.is_dir() and not is_project else ".",
        )
        return self._add(step, force, path)

    def _add(
        self, step: ImageStep, force: bool = False, source: Path | None = None, filters: str | None = None
    ) -> Self:
        check_image(ImageSpec(steps=(step,)))
        self._steps += (_Step(step, force, source, filters),)
        return self

    def _outline(self) -> ImageSpec:
        """The spec as far as it is known without reading files."""
        python = "{}.{}".format(*sys.version_info)
        steps = tuple(each.step for each in self._steps)
        return ImageSpec(self.image_id, python, self.python_path, self.install_cmd, steps)

    def _package(self) -> tuple[ImageSpec, Blobs]:
        """The spec and the files that it names, as they are now. Blocks."""
        steps, blobs = [], {}
        for step, force, source, filter_options in self._steps:
            if source:
                from aiokt._code import package_path

                manifest, files = package_path(source, filter_options)
                step = replace(step, manifest=manifest)
                blobs.update(files)
            steps.append(replace(step, nonce=os.urandom(8).hex()) if force else step)
        return replace(self._outline(), steps=tuple(steps)), blobs

    @classmethod
    def _from_spec(cls, spec: ImageSpec) -> Self:
        image = cls(None, spec.image_id, spec.python_path, spec.install_cmd)
        image._steps = tuple(map(_Step, spec.steps))
        return image


def _is_path(package: str) -> bool:
    return not package.replace("-", "_").isidentifier() or _locate(package) is None


def _locate(name: str) -> Path | None:
    try:
        found = importlib.util.find_spec(name.replace("-", "_"))
    except ValueError:  # imported, but from no file
        return None
    places = [*(found.submodule_search_locations or filter(None, [found.origin]))] if found else []
    # A project's folder, seen from its parent, passes for a namespace package.
    is_project = any(Path(p, marker).exists() for p in places for marker in ("pyproject.toml", "setup.py"))
    return Path(places[0]) if places and os.path.exists(places[0]) and not is_project else None


def _find_package(package: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(package))) if _is_path(package) else _locate(package)
    if not package or not path or not path.exists():
        raise ValueError(f"sync_package found no package to import and no directory named {package!r}")
    return path
