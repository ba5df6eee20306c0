"""Run ordinary Python functions and classes on Kubernetes, or on this machine, and await them.

Each name is loaded when it is first used, so that importing aiokt costs next to nothing. A program that
has asyncio gets the handles at once, since their first use would otherwise hold up its event loop.
"""

import importlib
import sys as _sys
from typing import TYPE_CHECKING, Any

from aiokt._resources import access as _access
from aiokt.wire import former_names as _former_names
from aiokt.wire import hooks as _hooks
from aiokt.wire.errors import (
    AuthError,
    CallLost,
    CallTimeout,
    DataLost,
    DataStoreError,
    DeploySuperseded,
    Error,
    GatewayUnavailable,
    ImagePullError,
    JobCancelled,
    JobNotFound,
    KnativeServiceConflictError,
    KubernetesCredentialsError,
    LimitExceeded,
    MethodNotFound,
    NotebookError,
    Overloaded,
    PodContainerError,
    PodTerminatedError,
    ProtocolError,
    QueueUnschedulableError,
    RateLimited,
    RemoteError,
    ResourceNotAvailableError,
    Retry,
    RsyncError,
    SecretNotFound,
    SerializationError,
    ServiceHealthError,
    ServiceNotFound,
    ServiceTimeoutError,
    SessionLost,
    StartupError,
    TransientError,
    VersionMismatchError,
    VolumeNotFound,
    WorkerCrashed,
    WorkerMembershipChanged,
)
from aiokt.wire.version import VERSION as _VERSION

if _sys.platform == "win32":
    raise ImportError(
        "aiokt needs Linux or macOS. On Windows, use WSL: run `wsl --install`, then install aiokt inside it."
    )

if TYPE_CHECKING:
    from aiokt import distributed, images, testing
    from aiokt._breakpoint import deep_breakpoint
    from aiokt._client.batches.handle import Batch
    from aiokt._client.client import AsyncClient
    from aiokt._client.data.refs import Ref, ref, ref_async
    from aiokt._client.handles.app import App, app, asgi
    from aiokt._client.handles.cls import Cls, cls
    from aiokt._client.handles.fn import Fn, fn
    from aiokt._client.handles.pool import Pool, pool
    from aiokt._client.jobs import Job
    from aiokt._client.keys.api import get, get_async, ls, ls_async, put, put_async, rm, rm_async
    from aiokt._client.keys.window import BroadcastWindow
    from aiokt._config import config
    from aiokt._context import context
    from aiokt._decorators import async_, autoscale, compute, distribute
    from aiokt._report import report
    from aiokt._resources.compute import Compute
    from aiokt._resources.image import Image
    from aiokt._resources.logging_config import LoggingConfig
    from aiokt._resources.secret import Secret, secret
    from aiokt._resources.volume import Volume
    from aiokt._serving import batched, multiplexed
    from aiokt.wire.schema.status import LogLine, ReplicaStatus, ServiceStatus

__version__ = _VERSION
__all__ = [
    "App",
    "AsyncClient",
    "AuthError",
    "Batch",
    "BroadcastWindow",
    "CallLost",
    "CallTimeout",
    "Cls",
    "Compute",
    "DataLost",
    "DataStoreError",
    "DeploySuperseded",
    "Error",
    "Fn",
    "GatewayUnavailable",
    "Image",
    "ImagePullError",
    "Job",
    "JobCancelled",
    "JobNotFound",
    "KnativeServiceConflictError",
    "KubernetesCredentialsError",
    "LimitExceeded",
    "LogLine",
    "LoggingConfig",
    "MethodNotFound",
    "NotebookError",
    "Overloaded",
    "PodContainerError",
    "PodTerminatedError",
    "Pool",
    "ProtocolError",
    "QueueUnschedulableError",
    "RateLimited",
    "Ref",
    "RemoteError",
    "ReplicaStatus",
    "ResourceNotAvailableError",
    "Retry",
    "RsyncError",
    "Secret",
    "SecretNotFound",
    "SerializationError",
    "ServiceHealthError",
    "ServiceNotFound",
    "ServiceStatus",
    "ServiceTimeoutError",
    "SessionLost",
    "StartupError",
    "TransientError",
    "VersionMismatchError",
    "Volume",
    "VolumeNotFound",
    "WorkerCrashed",
    "WorkerMembershipChanged",
    "app",
    "asgi",
    "async_",
    "autoscale",
    "batched",
    "cls",
    "compute",
    "config",
    "context",
    "deep_breakpoint",
    "distribute",
    "distributed",
    "fn",
    "get",
    "get_async",
    "images",
    "ls",
    "ls_async",
    "multiplexed",
    "pool",
    "put",
    "put_async",
    "ref",
    "ref_async",
    "report",
    "rm",
    "rm_async",
    "secret",
    "testing",
]

_MODULES = ("distributed", "images", "testing")
_HOMES = {
    name: module
    for module, names in {
        "_breakpoint": ("deep_breakpoint",),
        "_client.handles.app": ("App", "app", "asgi"),
        "_client.batches.handle": ("Batch",),
        "_client.client": ("AsyncClient",),
        "_client.data.refs": ("Ref", "ref", "ref_async"),
        "_client.handles.cls": ("Cls", "cls"),
        "_client.handles.fn": ("Fn", "fn"),
        "_client.handles.pool": ("Pool", "pool"),
        "_client.jobs": ("Job",),
        "_client.keys.api": ("get", "get_async", "ls", "ls_async", "put", "put_async", "rm", "rm_async"),
        "_client.keys.window": ("BroadcastWindow",),
        "_config": ("config",),
        "_context": ("context",),
        "_decorators": ("async_", "autoscale", "compute", "distribute"),
        "_report": ("report",),
        "_resources.compute": ("Compute",),
        "_resources.image": ("Image",),
        "_resources.logging_config": ("LoggingConfig",),
        "_resources.secret": ("Secret", "secret"),
        "_resources.volume": ("Volume",),
        "_serving": ("batched", "multiplexed"),
        "wire.schema.status": ("LogLine", "ReplicaStatus", "ServiceStatus"),
    }.items()
    for name in names
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"aiokt.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'aiokt' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"aiokt.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _make_ref(state: dict[str, Any], may_unpickle: bool) -> object:
    from aiokt._client.data.refs import Ref

    return Ref(state, may_unpickle)


def _load_handle(state: dict[str, Any]) -> object:
    from aiokt._client.handles import from_state

    return from_state(state)


def _load_resource_actions() -> _access.ResourceActions:
    from aiokt._client import resource_actions

    return resource_actions


# The codecs and the resources are below the client, and reach it only through these.
_hooks.set_handle_loader(_load_handle)
_hooks.set_ref_maker(_make_ref)
_access.set_actions_loader(_load_resource_actions)

_former_names.install()

if "asyncio" in _sys.modules and _sys.modules.keys().isdisjoint(("aiokt_gateway", "aiokt_pod")):
    for _name in "fn", "Compute":
        importlib.import_module(f"aiokt.{_HOMES[_name]}")
