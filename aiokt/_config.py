"""`kt.config`: settings from this process, then the environment, then `$AIOKT_HOME/config.yaml`."""

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from aiokt._config_file import kube_context_namespace, read_settings, write_settings

T = TypeVar("T")

MAX_USERNAME_LENGTH = 16
MAX_PREFIX_LENGTH = 24
_KUBETORCH_KEYS = {"username", "namespace", "stream_logs", "launch_timeout"}


def _text(value: object) -> str:
    if not isinstance(value, str) or not re.sub("[\t\xa0]", " ", value).isprintable():
        raise ValueError("must be one line of text")
    return value.strip()


def _matching(pattern: str, expected: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, text := _text(value).lower()):
            raise ValueError(f"must be {expected}")
        return text

    return parse


def _username(value: object) -> str:
    name = re.sub(r"^[^a-z]+", "", re.sub(r"[_/]", "-", _text(value).lower()))
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
        raise ValueError("must have a letter, and only letters, digits, '-', '_' and '/'")
    if name in ("kt", "kubetorch", "knative"):
        raise ValueError("must not be one of the reserved names kt, kubetorch and knative")
    return name[:MAX_USERNAME_LENGTH].rstrip("-")


def _url(value: object) -> str:
    if not re.fullmatch(r"(?i)(http|ws)s?://[^/\s]\S*", url := _text(value)):
        raise ValueError("must be a URL such as https://gateway.example.com")
    return url.rstrip("/")


def _path(value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    return os.path.abspath(os.path.expanduser(_text(path)))


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("must be true or false")
    return word in ("true", "yes", "on", "1")


def _seconds(value: object) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([smh]?)", str(value).strip().lower())
    seconds = float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1) if match else 0
    if not 0 < seconds < math.inf:
        raise ValueError("must be a duration above zero, such as 900, 90s or 15m")
    return seconds


def _names(value: object) -> list[str]:
    if isinstance(value, str) and value.startswith("{"):
        return []  # in a worker, AIOKT_VOLUMES says where that service's own volumes are
    items = value if isinstance(value, list | tuple) else _text(value).split(",")
    return [name for item in items if (name := _text(item))]


_namespace = _matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "up to 63 letters, digits and inner '-'")
_prefix = _matching(
    rf"[a-z]([a-z0-9-]{{0,{MAX_PREFIX_LENGTH - 2}}}[a-z0-9])?",
    f"up to {MAX_PREFIX_LENGTH} letters, digits and inner '-', starting with a letter",
)


class _Setting(Generic[T]):
    def __init__(self, parse: Callable[[object], T], default: T) -> None:
        self.parse = parse
        self.default = default

    def __set_name__(self, owner: type, key: str) -> None:
        self.key = key
        _SETTINGS[key] = self

    def __get__(self, config: "Config | None", owner: type) -> T:
        value: Any = self if config is None else config.get(self.key)
        return value  # type: ignore[no-any-return]

    def __set__(self, config: "Config", value: T | None) -> None:
        config.set(self.key, value)

    def __delete__(self, config: "Config") -> None:
        config.unset(self.key)


_SETTINGS: dict[str, _Setting[Any]] = {}


class Listed(NamedTuple):
    key: str
    value: Any
    source: str  # "kt.config", the variable's name, the file's path, "kube context" or "default"


class Config:
    """aiokt's settings. The environment and the file are consulted at each access."""

    username = _Setting[str | None](_username, None)
    prefix = _Setting[str | None](_prefix, None)
    namespace = _Setting[str](_namespace, "default")
    backend = _Setting[str](_matching("local|kubernetes", "local or kubernetes"), "local")
    api_url = _Setting[str | None](_url, None)
    token = _Setting[str | None](_text, None)
    ca_file = _Setting[str | None](_path, None)
    kubeconfig = _Setting[str | None](_path, None)
    kube_context = _Setting[str | None](_text, None)
    install_namespace = _Setting[str](_namespace, "aiokt")
    stream_logs = _Setting[bool](_flag, True)
    stream_metrics = _Setting[bool](_flag, True)
    launch_timeout = _Setting[float](_seconds, 900.0)
    volumes = _Setting[list[str]](_names, [])

    def __init__(self) -> None:
        self._set: dict[str, Any] = {}
        self._unset: set[tuple[str, str]] = set()  # (file, key): gone from that file at the next write

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and not hasattr(Config, name):
            raise AttributeError(_unknown(name))
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{key}={value!r}' for key, value, _ in self.listing())})"

    @property
    def home(self) -> Path:
        """The directory that holds all local state. It may not exist yet."""
        return Path(_home())

    def get(self, key: str) -> Any:
        value = self._find(_known(key)).value
        return value.copy() if isinstance(value, list) else value

    def set(self, key: str, value: object) -> Any:
        """Set for this process, and return the value as understood. None stands for the default."""
        key, parsed = _parse(key, value)
        self._set[key] = parsed
        return parsed

    def unset(self, key: str) -> None:
        """Forget what was set here and what the file says. `write` makes that last."""
        self._set.pop(key := _known(key), None)
        self._unset.add((_file(), key))

    def write(self, values: Mapping[str, object] | None = None) -> None:
        """Save what was set or unset here, and `values`, to the file. The environment is never saved."""
        path = _file()
        removed = {key: None for file, key in self._unset if file == path}
        given = dict(_parse(key, value) for key, value in (values or {}).items())
        write_settings(path, removed | self._set | given, _parse)
        self._unset -= {(path, key) for key in removed}

    def listing(self) -> list[Listed]:
        """Every setting with its value and where that comes from. The token is hidden."""
        found = (self._find(key) for key in _SETTINGS)
        return [row._replace(value="<hidden>") if row.key == "token" and row.value else row for row in found]

    def _find(self, key: str) -> Listed:
        if key in self._set:
            return self._default(key) if self._set[key] is None else Listed(key, self._set[key], "kt.config")
        for family in ("AIOKT", "KT") if key in _KUBETORCH_KEYS else ("AIOKT",):
            if text := os.environ.get(variable := f"{family}_{key.upper()}", "").strip():
                try:
                    return Listed(*_parse(key, text), variable)
                except ValueError as error:
                    raise ValueError(f"environment variable {variable}: {error}") from None
        path = _file()
        if (path, key) not in self._unset and (value := read_settings(path, _parse).get(key)) is not None:
            return Listed(key, value, path)
        return self._default(key)

    def _default(self, key: str) -> Listed:
        uses_kube_context = key == "namespace" and self.backend == "kubernetes" and not self.api_url
        if uses_kube_context and (namespace := kube_context_namespace(self.kubeconfig, self.kube_context)):
            return Listed(key, namespace, "kube context")
        return Listed(key, _SETTINGS[key].default, "default")


def _home() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("AIOKT_HOME") or "~/.aiokt"))


def _file() -> str:
    return os.path.join(_home(), "config.yaml")


def _known(key: str) -> str:
    if (known := key.strip().lower().replace("-", "_")) not in _SETTINGS:
        raise ValueError(_unknown(key))
    return known


def _unknown(key: str) -> str:
    import difflib

    [nearest] = difflib.get_close_matches(key.lower(), _SETTINGS, n=1, cutoff=0)
    return f"there is no setting {key!r}; did you mean {nearest!r}? The settings are {', '.join(_SETTINGS)}"


def _parse(key: str, value: object) -> tuple[str, Any]:
    key = _known(key)
    try:
        return key, None if value is None or value == "" else _SETTINGS[key].parse(value)
    except ValueError as error:
        raise ValueError(f"{key} {error}" + ("" if key == "token" else f", not {value!r}")) from None


config = Config()
