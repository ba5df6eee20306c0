"""`kt.Secret`: values that reach a service as environment variables or read-only files."""

import asyncio
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from aiokt._config import config
from aiokt._resources import values as parse
from aiokt._resources.access import Client, blocking, client_or_default
from aiokt._resources.providers import PROVIDERS
from aiokt._text import decode_text
from aiokt.wire.errors import Error, SecretNotFound
from aiokt.wire.schema.rules import (
    MAX_SECRET_BYTES,
    check_choice,
    check_name,
    check_path,
    check_secret,
    require,
)
from aiokt.wire.schema.spec import SecretRef

Variables = Iterable[str] | Mapping[str, str]


class Secret:
    """Credentials for a service, from `values`, `env_vars`, the files at `path` or a `provider`.

    Files and variables are read when the secret is created or deployed, so a module that defines
    one can be imported in a pod. With only a name, it stands for a secret that exists already.
    """

    def __init__(
        self,
        name: str | None = None,
        provider: str | None = None,
        values: Mapping[str, str | bytes] | None = None,
        path: str | os.PathLike[str] | None = None,
        env_vars: Variables | None = None,
        override: bool = False,
        *,
        mount_path: str | None = None,
        namespace: str | None = None,
    ) -> None:
        self.provider = None if provider is None else parse.text(provider, "provider").lower()
        if self.provider is not None:
            check_choice(self.provider, "provider", sorted(PROVIDERS))
        sources = [source for source in (values, path, env_vars) if source is not None]
        require(len(sources) <= 1, "give a secret only one of values, path and env_vars")
        self._values = None if values is None else _encode(values)
        self._source = None if path is None else os.path.abspath(os.path.expanduser(parse.text(path, "path")))
        self._variables = None if env_vars is None else _variables(env_vars)
        self._has_source = bool(sources or provider)
        self.name = self._default_name() if name is None else name
        self.override = parse.flag(override, "override")
        self.mount_path = mount_path
        self.namespace = namespace
        self._client: Client | None = None
        check_name(self.name, "a secret's name")
        if namespace is not None:
            check_name(namespace, "namespace")
        if mount_path is not None:
            check_path(mount_path, "mount_path", starts=("/", "~/"))
        if self._values is not None:
            check_secret(self._values, mount_path)

    def __repr__(self) -> str:
        return f"Secret({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled secret is only its name, so a function that refers to one carries no values."""
        return type(self)._named, (self.name, self.namespace, self.mount_path)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    @classmethod
    def from_provider(
        cls, provider: str, name: str | None = None, path: str | None = None, override: bool = False
    ) -> Self:
        return cls(name, provider, path=path, override=override)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], name: str | None = None, override: bool = False) -> Self:
        """A file, or the files directly in a folder."""
        return cls(name, path=path, override=override)

    @classmethod
    def from_env(cls, env_vars: Variables, name: str | None = None, override: bool = False) -> Self:
        """Variables of this process. A dict maps each name in the pod to its name here."""
        return cls(name, env_vars=env_vars, override=override)

    @classmethod
    async def from_name_async(
        cls, name: str, namespace: str | None = None, *, client: Client | None = None
    ) -> Self:
        """An existing secret, or `SecretNotFound`. Its values stay where they are."""
        secret = cls._named(name, namespace)
        secret._client = client
        found = await secret._operate("secrets.get")
        secret.mount_path, secret.provider = found.get("mount_path"), found.get("provider")
        return secret

    @classmethod
    def from_name(cls, name: str, namespace: str | None = None, *, client: Client | None = None) -> Self:
        return blocking(cls.from_name_async)(name, namespace, client=client)

    @classmethod
    def builtin_providers(cls, as_str: bool = False) -> list[Any]:
        """The providers' names, or a secret for each."""
        return [name if as_str else cls(provider=name) for name in sorted(PROVIDERS)]

    @property
    def path(self) -> Path:
        """Inside a service, the directory that holds the secret's files, on either backend."""
        directories = json.loads(os.environ.get("AIOKT_SECRET_FILES") or "{}")
        if self.name not in directories:
            raise Error(
                f"{self!r} has a path only if it holds files, inside a service that lists it in secrets="
            )
        return Path(directories[self.name]).expanduser()

    async def create_async(self) -> Self:
        """Store it now. A deploy does so by itself."""
        require(self._has_source, f"{self!r} has nothing to store: give values, path, env_vars or provider")
        await self._provide(client_or_default(self._client), self.namespace)
        return self

    async def exists_async(self) -> bool:
        try:
            await self._operate("secrets.get")
        except SecretNotFound:
            return False
        return True

    async def delete_async(self) -> None:
        await self._operate("secrets.delete")

    create = blocking(create_async)
    exists = blocking(exists_async)
    delete = blocking(delete_async)

    @classmethod
    def _named(cls, name: str, namespace: str | None, mount_path: str | None = None) -> Self:
        return cls(name, namespace=namespace, mount_path=mount_path)

    @classmethod
    def _coerce(cls, item: object) -> "Secret":
        if isinstance(item, str):
            return cls(provider=item) if item in PROVIDERS else cls(item)
        if not isinstance(item, Secret):
            raise ValueError(f"each of secrets must be a kt.Secret or a name, not {type(item).__name__}")
        return item

    def _reference(self) -> SecretRef:
        return SecretRef(self.name, mount_path=self.mount_path)

    async def _operate(self, operation: str) -> Any:
        return await client_or_default(self._client)._operate(operation, {"name": self.name}, self.namespace)

    async def _provide(self, client: Client, namespace: str | None) -> SecretRef:
        """Store the values if this process has them, and else find those stored before."""
        arguments: dict[str, Any] = {"name": self.name}
        if not self._has_source:
            found = await client._operate("secrets.get", arguments, namespace)
            return SecretRef(self.name, found["version"], self.mount_path or found.get("mount_path"))
        values, mount_path = await asyncio.to_thread(self._read)
        check_secret(values, mount_path)
        arguments |= {"values": values, "mount_path": mount_path, "provider": self.provider}
        found = await client._operate("secrets.put", arguments | {"override": self.override}, namespace)
        return SecretRef(self.name, found["version"], mount_path)

    def _default_name(self) -> str:
        source = (
            self.provider or (self._source and os.path.basename(self._source)) or min(self._variables or [""])
        )
        stem = re.sub(r"[^a-z0-9]+", "-", source.lower()).strip("-")
        require(stem, "this secret needs a name")
        return "-".join(filter(None, [config.username, stem]))[:63].rstrip("-")

    def _read(self) -> tuple[dict[str, bytes], str | None]:
        """The values, and the directory in which a pod gets them if they are files."""
        if self._values is not None:
            return self._values, self.mount_path
        if self._variables is not None:
            return self._read_variables(self._variables), self.mount_path
        provider = PROVIDERS[self.provider] if self.provider else None
        if provider and provider.variables and self.mount_path is None:
            [variable] = provider.variables
            if not self._source and (variable in os.environ or not provider.directory):
                return self._read_variables({variable: variable}), None
            # As a variable it leaves the provider's directory writable, which is also its cache.
            [key, *_] = self._read_files(provider.directory, provider.files).values()
            file = f"the file that {self!r} reads {variable} from"
            try:
                require(token := decode_text(key).strip(), f"{file} is empty")
            except UnicodeDecodeError:
                raise ValueError(f"{file} has an unreadable character; save it as UTF-8") from None
            return {variable: token.encode("utf-8", "surrogateescape")}, None
        directory, names = (provider.directory, provider.files) if provider else (None, ())
        return self._read_files(directory, names), self.mount_path or directory or f"~/.secrets/{self.name}"

    def _read_variables(self, variables: dict[str, str]) -> dict[str, bytes]:
        # A value that was put in the dict by mistake must not show.
        unset = [
            key if key == name else f"the variable that env_vars[{key!r}] names"
            for key, name in variables.items()
            if name not in os.environ
        ]
        if unset:
            raise SecretNotFound(f"{self!r} needs {', '.join(unset)} to be set in this process's environment")
        return {key: os.fsencode(os.environ[name]) for key, name in variables.items()}

    def _read_files(self, directory: str | None, names: tuple[str, ...]) -> dict[str, bytes]:
        require(
            self._source or directory, f"{self!r} has no files to mount: leave mount_path out, or give path"
        )
        source = Path(self._source or directory or "").expanduser()
        if source.is_dir():
            candidates = [source / name for name in names] or sorted(source.iterdir())
        else:
            candidates = [source]
        files = {}
        for file in filter(Path.is_file, candidates):
            with file.open("rb") as opened:
                files[file.name] = opened.read(MAX_SECRET_BYTES + 1)
        if not files:
            raise SecretNotFound(f"{self!r} found no {' or '.join(names) or 'file'} at {source}")
        return files


def secret(
    name: str | None = None,
    provider: str | None = None,
    path: str | os.PathLike[str] | None = None,
    env_vars: Variables | None = None,
    namespace: str | None = None,
    override: bool = False,
) -> Secret:
    """A Secret from a provider, files or variables; with only a name, one that exists already."""
    return Secret(name, provider, path=path, env_vars=env_vars, override=override, namespace=namespace)


def _encode(values: object) -> dict[str, bytes]:
    return {
        key: value if isinstance(value, bytes) else os.fsencode(parse.text(value, f"values[{key!r}]"))
        for key, value in parse.mapping(values, "values").items()
    }


def _variables(env_vars: object) -> dict[str, str]:
    if isinstance(env_vars, Mapping):
        variables = parse.scalars(env_vars, "env_vars")
    else:
        variables = {name: name for name in parse.texts(env_vars, "env_vars")}
    require(variables, "env_vars must name at least one variable")
    require(
        all(map(str.isidentifier, variables.values())),
        "env_vars takes variables' names; values go in values=",
    )
    return variables
