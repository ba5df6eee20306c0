"""The names that our classes and functions had in the first release, and still have in pickles and records.

Stored values are read under these names, and new ones are written under them, so that a pod or a client
of that release understands us. `import aiokt` loads this, so it needs no library.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Former module: where its contents are now. Only those that public names and their values can lead to.
_MODULES = {
    "aiokt._client.app": "aiokt._client.handles.app",
    "aiokt._client.blocking": "aiokt._blocking",
    "aiokt._client.cls": "aiokt._client.handles.cls",
    "aiokt._client.deployable": "aiokt._client.handles.deployable",
    "aiokt._client.fn": "aiokt._client.handles.fn",
    "aiokt._client.handle": "aiokt._client.handles.handle",
    "aiokt._client.local": "aiokt._client.connection.local",
    "aiokt._client.locators": "aiokt._client.connection.locators",
    "aiokt._client.remote": "aiokt._client.handles.remote",
    "aiokt.wire.failures": "aiokt.wire.codecs.failures",
    "aiokt.wire.home": "aiokt.wire.host.home",
    "aiokt.wire.spec": "aiokt.wire.schema.spec",
    "aiokt.wire.status": "aiokt.wire.schema.status",
}
# What was renamed as well, by former module and name.
_RENAMED = {("aiokt.wire.status", "Method"): "MethodInfo"}

_FORMER_MODULES = {current: former for former, current in _MODULES.items()}
_FORMER_NAMES = {(module, current): former for (module, former), current in _RENAMED.items()}


def current_name(module: str, qualname: str) -> tuple[str, str]:
    return _MODULES.get(module, module), _RENAMED.get((module, qualname), qualname)


def former_name(module: str, qualname: str) -> tuple[str, str] | None:
    """None for what has not moved."""
    former = _FORMER_MODULES.get(module)
    return None if former is None else (former, _FORMER_NAMES.get((former, qualname), qualname))


class _FormerModules:
    """Imports a former module as one that hands on to the current one, as plain `pickle.loads` needs."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name in _MODULES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        current = importlib.import_module(_MODULES[module.__name__])

        def look_up(name: str) -> Any:
            if name.startswith("__"):  # such as `__file__`, which would make it pass for the current one
                raise AttributeError(name)
            return getattr(current, current_name(module.__name__, name)[1])

        vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_FormerModules())
