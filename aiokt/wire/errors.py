"""Every exception that aiokt raises. `status_code` is what an HTTP caller gets.

Error
├── TransientError                    trying again may work; `retries` repeats after these
│   ├── Overloaded
│   │   └── RateLimited
│   ├── WorkerCrashed
│   ├── PodTerminatedError
│   ├── WorkerMembershipChanged
│   ├── CallLost
│   └── GatewayUnavailable
├── Retry                             raised by a target, to be run again later
├── RemoteError, SerializationError, CallTimeout (a TimeoutError), JobCancelled, SessionLost
├── AuthError, LimitExceeded, ProtocolError, VersionMismatchError
├── ServiceNotFound (a ValueError), MethodNotFound (an AttributeError)
├── JobNotFound, SecretNotFound, VolumeNotFound
├── DataStoreError
│   └── DataLost
├── StartupError, DeploySuperseded, NotebookError, RsyncError
├── ImagePullError, PodContainerError, ServiceHealthError, ServiceTimeoutError
└── ResourceNotAvailableError, QueueUnschedulableError, KnativeServiceConflictError,
    KubernetesCredentialsError
"""

from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base of aiokt's own exceptions."""

    status_code: int = 500
    pod_name: str | None = None
    remote_traceback: str | None = None

    def __init__(self, *args: object, status_code: int | None = None) -> None:
        super().__init__(*args)
        if status_code is not None:
            self.status_code = status_code

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle's default calls the constructor with `args`, which not every constructor takes.
        cls = type(self)
        return _restore, (cls.__name__ if cls in BY_NAME.values() else cls, self.args), vars(self)


def _restore(cls: "str | type[Error]", args: tuple[object, ...]) -> Error:
    cls = BY_NAME[cls] if isinstance(cls, str) else cls
    error = cls.__new__(cls)
    error.args = args
    return error


class TransientError(Error):
    """The call failed through no fault of the target, and trying again may work."""

    status_code = 503


class Overloaded(TransientError):
    """The service's queue is full, or waiting in it would be a deadlock. The call never started."""


class RateLimited(Overloaded):
    """The API key is over its rate limit. The call never started; `retry_after` is in seconds."""

    status_code = 429
    retry_after: float = 1.0

    def __init__(self, *args: object, retry_after: float = 1.0) -> None:
        super().__init__(*args)
        self.retry_after = retry_after


def deadlock_error(cycle: Iterable[str]) -> Overloaded:
    """`cycle` names the calls that wait, each for the next, and ends as it begins."""
    cycle = tuple(cycle)
    error = Overloaded(
        f"deadlock in {' -> '.join(cycle)}: calls that wait hold every slot that this one could have, and "
        "one of them waits for this one. Raise serving(concurrency=) or add replicas"
    )
    vars(error)["cycle"] = cycle
    return error


class WorkerCrashed(TransientError):
    """The process that ran the call died."""

    status_code = 502


class PodTerminatedError(TransientError):
    """The pod that ran the call was stopped, evicted or killed."""

    def __init__(
        self,
        pod_name: str = "unknown",
        reason: str = "Unknown",
        status_code: int = 503,
        events: Iterable[Any] | None = None,
    ) -> None:
        super().__init__(f"Pod {pod_name} was terminated: {reason}", status_code=status_code)
        self.pod_name = pod_name
        self.reason = reason
        self.events = list(events or ())

    @property
    def evicted(self) -> bool:
        return self.reason == "Evicted"

    @property
    def oom_killed(self) -> bool:
        return self.reason == "OOMKilled"


class WorkerMembershipChanged(TransientError):
    """Pods joined or left a distributed service during the call."""

    def __init__(
        self,
        added_ips: Iterable[str] | None = None,
        removed_ips: Iterable[str] | None = None,
        previous_ips: Iterable[str] | None = None,
        current_ips: Iterable[str] | None = None,
        message: str | None = None,
    ) -> None:
        self.added_ips = set(added_ips or ())
        self.removed_ips = set(removed_ips or ())
        self.previous_ips = set(previous_ips or ())
        self.current_ips = set(current_ips or ())
        changes = {"left": self.removed_ips, "joined": self.added_ips}
        details = "".join(f"; {', '.join(sorted(ips))} {verb}" for verb, ips in changes.items() if ips)
        super().__init__(message or f"The workers changed during the call{details}")

    @property
    def is_critical(self) -> bool:
        return bool(self.removed_ips)


class CallLost(TransientError):
    """The connection was lost for good during the call, which may or may not have run."""

    status_code = 502


class GatewayUnavailable(TransientError):
    """The gateway cannot be reached."""


class Retry(Error):
    """Raise it in a target to have the call run again `after` so many seconds. It uses none of `retries`."""

    status_code = 503
    after: float = 1.0

    def __init__(self, *args: object, after: float = 1.0) -> None:
        if isinstance(after, bool) or not isinstance(after, int | float) or not 0 <= after < float("inf"):
            raise ValueError(f"after must be a number of seconds, 0 or more, not {after!r:.80}")
        if args and isinstance(args[0], int | float):
            raise TypeError(f"give the seconds by name: Retry(after={args[0]!r})")
        super().__init__(*args or [f"the target asked to be run again after {after:g} s"])
        self.after = float(after)


class RemoteError(Error):
    """Stands in for a remote exception that cannot be raised here as its own class."""

    error_type: str | None = None
    error_module: str | None = None

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.error_type, super().__str__())))


class SerializationError(Error):
    """A value cannot be encoded or decoded. The status is 400 when the caller's request is at fault."""


class CallTimeout(Error, TimeoutError):
    """The call did not finish within its `timeout`."""

    status_code = 504


class JobCancelled(Error):
    """The job was cancelled, so it has no result."""

    status_code = 409


class SessionLost(Error):
    """The worker that a session was pinned to has gone, and its state with it."""

    status_code = 410


class AuthError(Error):
    """The token is missing or wrong (401), or does not allow this (403)."""

    status_code = 401


class LimitExceeded(Error):
    """Something is larger than a stated limit."""

    status_code = 413


class ProtocolError(Error):
    """The other end sent something that the protocol does not allow."""

    status_code = 400


class VersionMismatchError(Error):
    """The two ends run releases of aiokt, or of Python, that cannot work together."""

    status_code = 409


class ServiceNotFound(Error, ValueError):
    """No service has that name."""

    status_code = 404


class MethodNotFound(Error, AttributeError):
    """The service has no such function or method."""

    status_code = 404


class JobNotFound(Error):
    """No job has that id, or its result has expired."""

    status_code = 404


class SecretNotFound(Error):
    """No secret has that name."""

    status_code = 404


class VolumeNotFound(Error):
    """No volume has that name."""

    status_code = 404


class DataStoreError(Error):
    """The data store has no such key, or cannot do this with what the key holds."""

    status_code = 404


class DataLost(DataStoreError):
    """The data was deleted or has expired, or its only holder is gone."""

    status_code = 410


class StartupError(Error):
    """The service failed while setting up, importing or constructing its target."""


class DeploySuperseded(Error):
    """A later deploy of the same service took this one's place."""

    status_code = 409


class NotebookError(Error):
    """A target that has no source file cannot be sent."""

    status_code = 400


class RsyncError(Error):
    """Code or files could not be copied."""


class ImagePullError(Error):
    """The cluster cannot pull the container image."""


class PodContainerError(Error):
    """A pod's container cannot start, or keeps exiting."""


class ServiceHealthError(Error):
    """The service started but is not healthy."""

    status_code = 503


class ServiceTimeoutError(Error):
    """The service was not ready within `launch_timeout`."""

    status_code = 504


class ResourceNotAvailableError(Error):
    """No machine has the CPUs, memory or GPUs that were asked for."""

    status_code = 503


class QueueUnschedulableError(Error):
    """The cluster's scheduling queue will not admit the pods."""

    status_code = 503


class KnativeServiceConflictError(Error):
    """Something that aiokt does not manage already has the service's name."""

    status_code = 409


class KubernetesCredentialsError(Error):
    """The kubeconfig is missing or unusable, or the cluster refuses it."""

    status_code = 401


BY_NAME: dict[str, type[Error]] = {
    name: value for name, value in vars().items() if isinstance(value, type) and issubclass(value, Error)
}

for _class in BY_NAME.values():
    _class.__module__ = "aiokt"  # Tracebacks show the name that users import.
