"""What a Compute can do with the pods of the service that it was deployed to."""

import asyncio
import copy
import os
import shlex
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aiokt._resources import values
from aiokt._resources.access import Client, actions, blocking, client_or_default
from aiokt._resources.image import Image
from aiokt._resources.settings import Settings
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, ServiceNotFound
from aiokt.wire.schema.rules import require
from aiokt.wire.schema.status import ReplicaStatus, ServiceStatus

Nodes = str | int | Iterable[str | int] | None


class Deployment(NamedTuple):
    client: Client | None
    namespace: str | None
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Deployment, (None, self.namespace, self.name)  # elsewhere, the default client serves

    async def operate(self, operation: str, **arguments: Any) -> Any:
        client = client_or_default(self.client)
        return await client._operate(operation, {"name": self.name, **arguments}, self.namespace)


class Pods:
    _settings: Settings
    _deployment: Deployment | None = None

    @property
    def service_name(self) -> str | None:
        """The service that this was last deployed to."""
        return self._deployment.name if self._deployment else None

    async def pods_async(self) -> list[ReplicaStatus]:
        """The service's replicas, but for those on their way out. Empty if there is no service."""
        status = await self._status()
        replicas = status.replicas if status else ()
        staying = [replica for replica in replicas if replica.state not in ("draining", "terminating")]
        return sorted(staying, key=lambda replica: (replica.ranks, replica.name))

    async def pod_names_async(self) -> list[str]:
        return [replica.name for replica in await self.pods_async()]

    async def is_up_async(self) -> bool:
        """Whether some pod is ready for calls."""
        return any(replica.state == "ready" for replica in await self.pods_async())

    async def run_bash_async(
        self, commands: str | Iterable[str], node: Nodes = None, container: str | None = None
    ) -> list[list[Any]]:
        """Run commands in the workers' environment, and give `[code, stdout, stderr]` per command per pod.

        `node` picks pods by name or index.
        """
        require(container is None, "container is not supported: commands run beside the workers")
        listed, pods = values.texts(commands, "commands"), await self._choose(node)
        results: list[list[Any]] = []
        for command in listed:
            runs = [self._deployed().operate("exec", replica=pod, command=command) for pod in pods]
            for result in await asyncio.gather(*runs, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                results.append(list(result))
        return results

    async def get_env_vars_async(self, keys: str | Iterable[str] | None = None) -> dict[str, str]:
        """Those of `keys` that the first pod's workers have; with no `keys`, those in `env_vars`."""
        if keys is None:
            return dict(self._settings.options.get("env_vars", {}))
        found = {}
        names = values.texts(keys, "keys")
        results = await self.run_bash_async([f"printenv -- {shlex.quote(name)}" for name in names], node=0)
        for name, (code, stdout, stderr) in zip(names, results, strict=True):
            if code == 0:
                found[name] = stdout.removesuffix("\n")
            elif stderr:
                raise Error(f"could not read {name} in the pod: {stderr.strip()}")
        return found

    async def pip_install_async(
        self, reqs: str | Iterable[str], node: None = None, override_remote_version: bool = False
    ) -> None:
        """Add a `pip_install` step to the running service's image, and wait for its new revision."""
        wanted = [*values.texts(reqs, "reqs"), *(["--upgrade"] if override_remote_version else [])]
        await self._extend(lambda image: image.pip_install(wanted), node)

    async def sync_package_async(self, package: str | os.PathLike[str], node: None = None) -> None:
        """Add a `sync_package` step to the running service's image, and wait for its new revision."""
        await self._extend(lambda image: image.sync_package(package), node)

    async def rsync_async(
        self,
        source: str | os.PathLike[str],
        dest: str | None = None,
        contents: bool = False,
        filter_options: str | None = None,
        force: bool = False,
    ) -> None:
        """Add a `copy` step to the running service's image, and wait for its new revision."""
        await self._extend(lambda image: image.copy(source, dest, contents, filter_options, force), None)

    async def ssh_async(self, pod_name: str | None = None) -> int:
        """Open a shell in a pod, by default the first, on this terminal. Gives its exit code."""
        [pod] = await self._choose(pod_name or 0)
        known, namespace, name = self._deployed()
        client = client_or_default(known)
        return await actions().open_pod_shell(client, namespace or client.namespace, name, pod)

    pods = blocking(pods_async)
    pod_names = blocking(pod_names_async)
    is_up = blocking(is_up_async)
    run_bash = blocking(run_bash_async)
    get_env_vars = blocking(get_env_vars_async)
    pip_install = blocking(pip_install_async)
    sync_package = blocking(sync_package_async)
    rsync = blocking(rsync_async)
    ssh = blocking(ssh_async)

    def _deployed(self) -> Deployment:
        if not self._deployment:
            raise ServiceNotFound(
                "this Compute has no service yet: deploy to it first, as in kt.fn(f).to(compute)"
            )
        return self._deployment

    async def _status(self) -> ServiceStatus | None:
        try:
            return dataclass_codec.load(ServiceStatus, await self._deployed().operate("status"), strict=False)
        except ServiceNotFound:
            return None

    async def _choose(self, node: Nodes) -> list[str]:
        service, names = self._deployed().name, await self.pod_names_async()
        if not names:
            raise Error(f"{service} has no pods: it has been torn down, or has scaled to zero")
        by_key: dict[object, str] = {**dict(enumerate(names)), **{name: name for name in names}}
        keys = names if node is None or node == "all" else values.listed(node)
        for key in keys:
            require(key in by_key, f"{service} has no pod {key!r}; its pods are {', '.join(names)}")
        return [by_key[key] for key in keys]

    async def _extend(self, add_step: Callable[[Image], Image], node: None) -> None:
        """Through the image, so that a pod that replaces one of today's has the change too."""
        require(node is None, "node is not supported: every pod of a service has the same image")
        known, namespace, name = self._deployed()
        client = client_or_default(known)
        addition = await asyncio.to_thread(add_step, Image())
        spec, blobs = await asyncio.to_thread(addition._package)
        await actions().extend_image(client, namespace, name, spec.steps, blobs)
        image = copy.copy(self._settings.options.get("image") or Image())
        image._steps += addition._steps
        self._settings = self._settings.changed({"image": image})
