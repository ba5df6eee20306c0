"""The YAML files behind the settings. yaml is slow to import, so that waits until a file exists."""

import fcntl
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiokt._kubeconfig import SERVICE_ACCOUNT, kubeconfig_files, read_kubeconfig
from aiokt.wire.storage.atomic import write_atomically

FORMAT_VERSION = 1

# Gives a key and its value in their proper form, or raises ValueError.
Parse = Callable[[str, object], tuple[str, Any]]


def read_settings(path: str, parse: Parse) -> dict[str, Any]:
    stamp = _stamp(path)
    return _load_settings(path, stamp, parse) if stamp else {}


def write_settings(path: str, changes: dict[str, Any], parse: Parse) -> None:
    """Merge `changes` into the file; None removes a key."""
    import yaml

    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with open(f"{path}.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _load_settings.cache_clear()
        merged = {"version": FORMAT_VERSION} | read_settings(path, parse) | changes
        kept = {key: value for key, value in merged.items() if value is not None}
        text = yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)
        write_atomically(os.path.realpath(path), text.encode())
        _load_settings.cache_clear()


def kube_context_namespace(kubeconfig: str | None, context: str | None) -> str | None:
    """The namespace of that context, or of the current one."""
    files = tuple((path, stamp) for path in kubeconfig_files(kubeconfig) if (stamp := _stamp(path)))
    if not files and not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
        own = SERVICE_ACCOUNT / "namespace"
        return own.read_text().strip() if own.exists() else None
    return _load_namespace(files, context)


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=4)
def _load_settings(path: str, stamp: object, parse: Parse) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for line, name, value in _pairs(path):
        try:
            if name.lower() == "version":
                if value != str(FORMAT_VERSION):
                    raise ValueError(f"this aiokt reads version {FORMAT_VERSION}, not {value}; upgrade it")
                continue
            key, parsed = parse(name, value)
            if settings.setdefault(key, parsed) != parsed:
                raise ValueError(f"{key} is set twice; keep one")
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    return settings


def _pairs(path: str) -> list[tuple[int, str, object]]:
    """Each line number, key and value. Values stay text, so that `username: no` is not False."""
    import yaml

    from aiokt._yaml_text import UnreadableLine, yaml_text

    def plain(node: yaml.Node) -> object:
        if isinstance(node, yaml.SequenceNode):
            return [item.value if isinstance(item, yaml.ScalarNode) else {} for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {}
        return None if node.tag.endswith(":null") else node.value

    # yaml's own messages quote the line, which may hold the token.
    try:
        document = yaml.compose(yaml_text(Path(path).read_bytes(), nested=False), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        line = mark.line + 1 if mark else 1
        raise ValueError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except UnreadableLine as error:
        raise ValueError(f"{path}, {error}") from None
    if document is None or plain(document) is None:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise ValueError(f"{path}, line {document.start_mark.line + 1}: expected lines of 'key: value'")
    return [(key.start_mark.line + 1, str(plain(key)), plain(value)) for key, value in document.value]


@functools.lru_cache(maxsize=8)
def _load_namespace(files: tuple[tuple[str, object], ...], context: str | None) -> str | None:
    try:
        merged = read_kubeconfig([path for path, _ in files])
        chosen = merged.entries["context"][context or merged.current_context] if merged else {}
    except (KeyError, TypeError, ValueError):
        return None  # connecting to the cluster reports a broken kubeconfig
    return chosen.get("namespace")
