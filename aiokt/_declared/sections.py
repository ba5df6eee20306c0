"""From the sections of a services file, or the flags of `kt deploy`, to a Compute.

The valid keys are the parameters of the Python interface, so the two cannot drift apart.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from aiokt._declared.document import Mistake, YamlEntry, parse
from aiokt._resources.compute import Compute
from aiokt._resources.image import Image
from aiokt._resources.secret import Secret
from aiokt._resources.volume import Volume
from aiokt.wire.errors import Error, StartupError
from aiokt.wire.signatures import signature_of

T = TypeVar("T")

SECTIONS = ("compute", "image", "serving", "autoscale", "distribute")

_TEXT_MAPS = ("env_vars", "labels", "annotations", "node_selector", "mounts")
_IMAGE_FIELDS = ("image_id", "python_path", "install_cmd")
_IMAGE_STEPS = ("pip_install", "run_bash", "set_env_vars", "copy", "rsync", "sync_package")
# A secret's values do not belong in a file, and `kt deploy` chooses the namespace and the gateway.
_NOT_IN_FILES = ("values", "namespace", "kubeconfig_path")


def configure(compute: Compute, sections: Mapping[str, YamlEntry]) -> Compute:
    """Apply those of SECTIONS that are there. Relative paths start from the working directory."""

    def update(**options: Any) -> None:
        compute._settings = compute._settings.changed(options)

    if entry := sections.get("compute"):
        _call(update, entry, like=Compute)
        if compute.image and "image" in sections and "image" in entry.options(_parameters(Compute)):
            raise sections["image"].mistake("compute has an image too; keep one")
    if entry := sections.get("image"):
        compute.image = _image(entry)
    for name in ("serving", "autoscale", "distribute"):
        if entry := sections.get(name):
            _call(getattr(compute, name), entry)
    return compute


def _parameters(function: Callable[..., Any]) -> list[str]:
    return [name for name in signature_of(function).parameters if name not in _NOT_IN_FILES]


def _call(function: Callable[..., Any], entry: YamlEntry, like: Callable[..., Any] | None = None) -> Any:
    """Call `function` with a mapping's keys. A complaint goes to the line of the key that it names."""
    options = entry.options(_parameters(like or function))
    arguments = {key: _argument(key, option) for key, option in options.items()}
    try:
        return function(**arguments)
    except (Error, OSError, TypeError, ValueError) as error:
        named = (options[word] for word in re.findall(r"\w+", str(error)) if word in options)
        raise next(named, entry).mistake(str(error)) from None


def checked(entry: YamlEntry, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, and lay what it finds wrong at the line of `entry`."""
    try:
        return function(*arguments)
    except (Mistake, StartupError):
        raise
    except (Error, OSError, ValueError) as error:
        raise entry.mistake(str(error)) from None


def _argument(key: str, entry: YamlEntry) -> Any:
    if key in _TEXT_MAPS and entry.is_mapping:
        return _text_map(entry)
    if key == "image":
        return _image(entry)
    if key == "secrets":
        return [_resource(Secret, item) for item in entry.items()]
    if key == "volumes":
        return [_resource(Volume, item) for item in entry.items()]
    return entry.value()


def _text_map(entry: YamlEntry) -> dict[str, str]:
    return {name: item.text() for name, item in entry.mapping().items()}


def _resource(kind: type[Secret] | type[Volume], entry: YamlEntry) -> Any:
    return _call(kind, entry) if entry.is_mapping else checked(entry, kind._coerce, entry.text())


def _image(entry: YamlEntry) -> Image:
    """An image's name, a mapping of steps in the order they run, or a list of such mappings."""
    if not (entry.is_mapping or entry.is_list):
        return checked(entry, Image().from_docker, entry.text())
    pairs = [pair for part in entry.items() for pair in part.options(_IMAGE_FIELDS + _IMAGE_STEPS).items()]
    fields = {key: item.text() for key, item in pairs if key in _IMAGE_FIELDS}
    image = checked(entry, lambda: Image(**fields))
    for key, step in pairs:
        if key == "set_env_vars":
            checked(step, image.set_env_vars, _text_map(step))
        elif key == "pip_install" and not step.is_mapping:
            checked(step, image.pip_install, [item.text() for item in step.items()])
        elif key in _IMAGE_STEPS:
            for item in step.items():
                add = getattr(image, key)
                _call(add, item) if item.is_mapping else checked(item, add, item.text())
    return image


def from_flags(base: Compute | None = None, /, **given: str | None) -> Compute:
    """Each flag is a section, as text."""
    flags = {key: parse(text, f"--{key}") for key, text in given.items() if text is not None}
    return configure(base or Compute(), flags)
