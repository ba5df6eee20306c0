"""From Python names to service names, and the names that a lookup tries."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from aiokt._config import MAX_USERNAME_LENGTH, config

MAX_LENGTH = 40
_HASH_LENGTH = 6
# A CI checkout is usually detached, so its variables know the branch where git does not.
_BRANCH_VARIABLES = (
    "GITHUB_HEAD_REF",
    "GITHUB_REF_NAME",
    "CI_COMMIT_REF_NAME",
    "CIRCLE_BRANCH",
    "BUILDKITE_BRANCH",
    "BITBUCKET_BRANCH",
    "BRANCH_NAME",
)


def service_name(name_or_qualname: str, *, prefixed: bool = True) -> str:
    """A DNS-1035 label of at most 40 characters. Such a name, given again, stays as it is."""
    return _with_prefix(_own_prefix() if prefixed else None, _label(name_or_qualname))


def lookup_names(name: str, reload_prefixes: str | Iterable[str] | None = ()) -> list[str]:
    """The services that `name` may mean to a reader, best first. Blocks."""
    prefixes: list[str | None] = []
    if reload_prefixes:
        for given in [reload_prefixes] if isinstance(reload_prefixes, str) else reload_prefixes:
            prefixes += [_as_prefix(given), _as_username(given)]
    elif config.prefix:
        prefixes = [config.prefix]
    else:
        prefixes = [*filter(None, [config.username, _as_username(_git_branch())]), None]
    return list(dict.fromkeys(_with_prefix(prefix, _label(name)) for prefix in prefixes))


def own_names(name: str) -> list[str]:
    """The services that `name` may mean to an operation that changes one."""
    return list(dict.fromkeys([service_name(name), _label(name)]))


def _own_prefix() -> str | None:
    return config.prefix or config.username


def _with_prefix(prefix: str | None, label: str) -> str:
    return _label(f"{prefix}-{label}") if prefix and not label.startswith(f"{prefix}-") else label


def _label(name: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"a service's name must be text that is not empty, not {name!r}")
    name = unicodedata.normalize("NFKD", name.replace("<locals>.", "")).lower().strip()
    name = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", name)  # accents
    label = _words(name)
    if not label[:1].isalpha():
        label = f"svc-{label}".rstrip("-")
    if name.isascii() and len(label) <= MAX_LENGTH:
        return label
    # Something is lost, so a hash keeps different names apart.
    whole = label if name.isascii() else name
    mark = hashlib.sha256(whole.encode("utf-8", "surrogatepass")).hexdigest()[:_HASH_LENGTH]
    return f"{label[: MAX_LENGTH - _HASH_LENGTH - 1].rstrip('-')}-{mark}"


def _words(text: str) -> str:
    return re.sub(r"[^a-z0-9-]+", "-", text).strip("-")


def _as_prefix(text: str) -> str:
    return _words(text.lower()).lstrip("0123456789-")


def _as_username(text: str) -> str:
    return _as_prefix(text)[:MAX_USERNAME_LENGTH].rstrip("-")


def _git_branch() -> str:
    for variable in _BRANCH_VARIABLES:
        if branch := os.environ.get(variable):
            return branch
    try:
        here = Path.cwd()
        git = next(path for directory in (here, *here.parents) if (path := directory / ".git").exists())
        if git.is_file():  # a worktree or a submodule
            git = git.parent / os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
        return os.fsdecode((git / "HEAD").read_bytes()).partition("ref: refs/heads/")[2].strip()
    except (OSError, StopIteration):
        return ""
