"""`python -m aiokt_gateway`: run a gateway until it is signalled, asked to stop, or idle."""

import argparse
import contextlib
import gc
import math
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from aiokt.wire.schema import span_export
from aiokt.wire.schema.proxies import Network, parse_network
from aiokt_gateway.settings import GatewaySettings, SharedState

if TYPE_CHECKING:
    from aiokt_gateway.backends.base import Backend
    from aiokt_gateway.tasks import Tasks

CLUSTER_PORT = 8080
_LOCAL_TTL = 3600.0
_OPEN_FILES = 10240  # the most that macOS grants
# Calls in flight are no garbage, yet at the default of 700 the collector scans them again and again.
_YOUNG_OBJECTS = 20_000


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    if options.detach and os.fork():
        os._exit(0)  # whoever started us is left with no child to reap
    _allow_many_connections()
    _declare_asyncio()
    gc.disable()  # importing makes much to scan, and no garbage

    from aiokt.wire.errors import Error
    from aiokt_gateway.logs import log_to_stderr

    log_to_stderr(as_json=options.json_logs)
    try:
        with contextlib.ExitStack() as held:
            options.state = SharedState.from_environment() if options.shared else None
            listener = _take_over(options, held) if options.backend == "kubernetes" else None
            import uvloop

            uvloop.run(_run(options, held, listener))
    except (Error, OSError, ValueError) as error:
        sys.exit(f"aiokt gateway: {error}")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m aiokt_gateway", description="Run an aiokt gateway.")
    add = parser.add_argument
    add("--backend", choices=["local", "kubernetes"], default="local", help="where pods run")
    add("--host", help="default: 127.0.0.1 locally, every interface on Kubernetes")
    add("--port", type=_port, help=f"default: the last one if free locally, {CLUSTER_PORT} on Kubernetes")
    add("--data", type=Path, help="the directory for blobs, jobs and logs; needed on Kubernetes")
    add(
        "--shared",
        action="store_true",
        help="be one of several on Kubernetes, which share $AIOKT_DATABASE_URL and $AIOKT_BUCKET_URL",
    )
    add("--tls-cert", type=Path, help="serve HTTPS with this certificate chain")
    add("--tls-key", type=Path, help="the certificate's private key")
    add("--idle-exit", type=_seconds, metavar="SECONDS", help="exit after this long with nothing to do")
    add(
        "--session-linger",
        type=_seconds,
        metavar="SECONDS",
        default=os.environ.get("AIOKT_SESSION_LINGER") or GatewaySettings.session_linger,
        help="how long a dropped connection's calls wait for it; default: $AIOKT_SESSION_LINGER, or 30",
    )
    add(
        "--resume-window",
        type=_seconds,
        metavar="SECONDS",
        default=os.environ.get("AIOKT_RESUME_WINDOW") or GatewaySettings.resume_window,
        help="how long calls wait for the next gateway; default: $AIOKT_RESUME_WINDOW, or 120",
    )
    add(
        "--data-quota",
        type=_bytes,
        metavar="SIZE",
        default=os.environ.get("AIOKT_DATA_QUOTA") or None,
        help="how much data each namespace may store; default: $AIOKT_DATA_QUOTA, or half of the disk",
    )
    add(
        "--trusted-proxies",
        type=_networks,
        metavar="NETWORK,...",
        default=os.environ.get("AIOKT_TRUSTED_PROXIES", ""),
        help="whose Forwarded and X-Forwarded-* headers to believe; default: $AIOKT_TRUSTED_PROXIES, or none",
    )
    add("--json-logs", action="store_true", help="log one JSON object a line")
    add(
        "--access-log",
        action="store_true",
        default=os.environ.get("AIOKT_ACCESS_LOG", "").lower() in ("1", "true", "yes", "on"),
        help="log each HTTP request to a service; default: only with AIOKT_ACCESS_LOG=1",
    )
    add(
        "--otlp-endpoint",
        metavar="URL",
        default=os.environ.get("AIOKT_OTLP_ENDPOINT") or None,
        help="a collector for the spans of HTTP requests; default: $AIOKT_OTLP_ENDPOINT, or none",
    )
    add(
        "--trace-ratio",
        metavar="RATIO",
        default=os.environ.get("AIOKT_TRACE_RATIO") or "1",
        help="of the requests with no traceparent, the share to trace; default: $AIOKT_TRACE_RATIO, or 1",
    )
    add("--ready-fd", type=int, metavar="FD", help="write a line to this descriptor once serving")
    add("--detach", action="store_true", help="go on in the background")
    options = parser.parse_args(arguments)
    if bool(options.tls_cert) != bool(options.tls_key):
        parser.error("--tls-cert and --tls-key go together")
    for path in filter(None, (options.tls_cert, options.tls_key)):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if options.backend == "kubernetes" and options.data is None:
        parser.error("--backend kubernetes needs --data")
    if options.shared and (
        options.backend != "kubernetes" or not {"POD_NAME", "POD_IP"} <= os.environ.keys()
    ):
        parser.error("--shared is for a pod of `kt install --state-secret`, which sets POD_NAME and POD_IP")
    return options


def _port(text: str) -> int:
    if text.isdecimal() and int(text) < 65536:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _bytes(text: str) -> int:
    from aiokt.wire.schema.quantities import parse_quantity

    try:
        return int(parse_quantity(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _networks(text: str) -> tuple[Network, ...]:
    try:
        return tuple(map(parse_network, text.replace(",", " ").split()))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _declare_asyncio() -> None:
    """If sniffio is installed, anyio asks it which loop runs. In a callback it cannot tell by itself."""
    with contextlib.suppress(ImportError):
        from sniffio import thread_local

        thread_local.name = "asyncio"


def _take_over(options: argparse.Namespace, held: contextlib.ExitStack) -> socket.socket:
    """Wait to be the data directory's one gateway. Until then the port is shut, so the pod is not ready."""
    from aiokt.wire.host.servers import listen
    from aiokt_gateway.store.lock import sole_use_of

    # Process 1 has no default handlers. Until it serves, a gateway has nothing to finish.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the pod's bootstrap holds it back
    held.enter_context(sole_use_of(options.data))
    # Before the slow imports: a probe that comes early is then answered the moment that we serve.
    port = CLUSTER_PORT if options.port is None else options.port
    return held.enter_context(listen(options.host or "0.0.0.0", port))


async def _run(
    options: argparse.Namespace, held: contextlib.ExitStack, listener: socket.socket | None
) -> None:
    """A local gateway comes with no `listener`, since its home says which port to use."""
    from aiokt_gateway.tasks import Tasks, task_group

    def on_ready() -> None:
        if options.ready_fd is not None:
            with contextlib.suppress(OSError), open(options.ready_fd, "wb") as waiter:  # it may have left
                waiter.write(b"ready\n")

    async with task_group() as group:
        tasks = Tasks(group)
        if listener is None:
            settings, backend, listener = _local(options, held, tasks)
            listeners = [listener]
        else:
            from aiokt.wire.host.servers import listen
            from aiokt.wire.schema.cluster import NAMES_POD_PORT
            from aiokt_gateway.backends.kubernetes import create

            settings = replace(_settings(options, options.data, None), names_port=NAMES_POD_PORT)
            if options.state is not None:
                settings = _as_one_of_several(settings, options.state, listener.getsockname()[1])
            backend = create(settings, tasks)
            listeners = [listener, held.enter_context(listen(listener.getsockname()[0], NAMES_POD_PORT))]

        from aiokt_gateway.http.server import serve

        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        gc.enable()
        await serve(settings, backend, tasks, listeners, on_ready)


def _settings(options: argparse.Namespace, data: Path, default_ttl: float | None) -> GatewaySettings:
    return GatewaySettings(
        data=data.absolute(),
        tls_cert=options.tls_cert and options.tls_cert.absolute(),
        tls_key=options.tls_key and options.tls_key.absolute(),
        access_log=options.access_log,
        traces_url=options.otlp_endpoint and span_export.traces_url(options.otlp_endpoint),
        trace_ratio=span_export.trace_ratio(options.trace_ratio),
        idle_exit=options.idle_exit,
        default_ttl=default_ttl,
        data_quota=options.data_quota,
        trusted_proxies=options.trusted_proxies,
        session_linger=options.session_linger,
        resume_window=options.resume_window,
    )


def _as_one_of_several(settings: GatewaySettings, state: SharedState, port: int) -> GatewaySettings:
    host = f"[{ip}]" if ":" in (ip := os.environ["POD_IP"]) else ip
    return replace(settings, shared=state, name=os.environ["POD_NAME"], address=f"{host}:{port}")


def _local(
    options: argparse.Namespace, held: contextlib.ExitStack, tasks: "Tasks"
) -> "tuple[GatewaySettings, Backend, socket.socket]":
    from aiokt.wire.host.home import LocalHome
    from aiokt_gateway.backends.local import occupy

    home = LocalHome(Path(os.environ.get("AIOKT_HOME") or "~/.aiokt").expanduser())
    settings = _settings(options, options.data or home.data, _LOCAL_TTL)
    return settings, *held.enter_context(
        occupy(home, settings, tasks, options.host or "127.0.0.1", options.port)
    )


if __name__ == "__main__":
    main()
