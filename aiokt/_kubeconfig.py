"""Finding kubeconfig files and merging them. The settings use this too, so yaml is imported late."""

import os
from pathlib import Path
from typing import Any, NamedTuple

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")  # in a pod
_KINDS = "context", "cluster", "user"
_PATH_KEYS = "certificate-authority", "client-certificate", "client-key", "tokenFile"

KubeEntry = dict[str, Any]


class Kubeconfig(NamedTuple):
    current_context: str | None
    entries: dict[str, dict[object, KubeEntry]]  # by kind and name, with absolute paths


def kubeconfig_files(kubeconfig: str | None) -> list[str]:
    """The files that the setting names, or else those that kubectl would read. They may not exist."""
    listed = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    return [os.path.expanduser(path) for path in listed.split(os.pathsep) if path]


def read_kubeconfig(paths: list[str]) -> Kubeconfig | None:
    """The first file to define something wins. None if no file exists; a broken one raises ValueError."""
    files = [_read(Path(path).absolute()) for path in paths if os.path.exists(path)]
    if not files:
        return None
    entries = {
        kind: {name: entry for file in files[::-1] for name, entry in file.entries[kind].items()}
        for kind in _KINDS
    }
    return Kubeconfig(next((file.current_context for file in files if file.current_context), None), entries)


def _read(path: Path) -> Kubeconfig:
    import yaml

    from aiokt._yaml_text import UnreadableLine, yaml_text

    try:
        document = yaml.safe_load(yaml_text(path.read_bytes())) or {}
        entries = {
            kind: {
                item["name"]: _anchored(item.get(kind) or {}, path.parent)
                for item in document.get(f"{kind}s") or ()
            }
            for kind in _KINDS
        }
        return Kubeconfig(document.get("current-context"), entries)
    except OSError as error:
        problem = str(error.strerror)
    except UnreadableLine as error:
        problem = str(error)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        problem = f"line {error.problem_mark.line + 1 if error.problem_mark else 1} is not valid YAML"
    except (AttributeError, KeyError, TypeError, ValueError):
        problem = "it does not hold lists of named clusters, users and contexts"
    raise ValueError(f"cannot read the kubeconfig {path}: {problem}")


def _anchored(entry: KubeEntry, directory: Path) -> KubeEntry:
    entry = {**entry, **{key: str(directory / entry[key]) for key in _PATH_KEYS if entry.get(key)}}
    if (plugin := entry.get("exec")) and os.sep in plugin["command"]:
        entry["exec"] = {**plugin, "command": str(directory / plugin["command"])}
    return entry
