"""Turn a kube context into a TLS context and headers, and renew them when they run out."""

import json
import math
import os
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from aiokt._cluster.kubeconfig import KubeContext, embedded
from aiokt.wire.errors import KubernetesCredentialsError

_FILE_LIFETIME = 60.0  # token files and certificates are rewritten without notice
_MARGIN = 10.0
_PLUGIN_TIMEOUT = 300.0  # it may be waiting for a login in a browser


@dataclass(frozen=True)
class Credential:
    tls: ssl.SSLContext | None
    headers: dict[str, str] = field(repr=False)
    obtained: float  # time.monotonic()
    stale: float  # time.time(), which goes on while a laptop sleeps


class Credentials:
    """Safe in any thread. Callers who find the credential wanting at once share one renewal."""

    def __init__(self, context: KubeContext) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._current: Credential | None = None

    def get(self, newer_than: float = -math.inf) -> Credential:
        asked = time.monotonic()
        with self._lock:
            current = self._current
            if (
                current is None
                or current.obtained <= newer_than
                or (current.obtained < asked and current.stale <= time.time())
            ):
                current = self._current = _obtain(self._context)
            return current


def _obtain(context: KubeContext) -> Credential:
    user = context.user
    token = (embedded(user, "tokenFile") or b"").decode() or user.get("token")
    certificate, key = embedded(user, "client-certificate"), embedded(user, "client-key")
    lifetime = _FILE_LIFETIME
    if user.get("exec") and not token and not certificate:
        token, certificate, key, expires = _run_plugin(context)
        left = expires - time.time()
        lifetime = left - min(_MARGIN, left / 4)
    headers = {"Authorization": f"Bearer {str(token).strip()}"} if token else {}
    if user.get("as"):
        headers["Impersonate-User"] = str(user["as"])
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise KubernetesCredentialsError(
            f"the token of the context {context.name!r} is not one line of ASCII"
        )
    tls = _tls(context, certificate, key) if context.server.startswith("https:") else None
    return Credential(tls, headers, time.monotonic(), time.time() + lifetime)


class _ServerTls(ssl.SSLContext):
    """Expects one name of every server. Through a proxy, httpx ignores its own `sni_hostname`."""

    kube_context: KubeContext

    def wrap_socket(self, sock: socket.socket, *args: Any, **options: Any) -> ssl.SSLSocket:
        options["server_hostname"] = self.kube_context.server_name
        return super().wrap_socket(sock, *args, **options)


def _tls(context: KubeContext, certificate: bytes | None, key: bytes | None) -> ssl.SSLContext:
    # Not create_default_context: from Python 3.13 its strict checks refuse CAs that kubectl accepts.
    tls = _ServerTls(ssl.PROTOCOL_TLS_CLIENT)
    tls.kube_context = context
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        if context.cluster.get("insecure-skip-tls-verify") is True:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        elif authority := embedded(context.cluster, "certificate-authority"):
            tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        else:
            tls.load_default_certs()
        if certificate:
            with tempfile.TemporaryDirectory() as private:  # ssl takes keys only from files
                (chain := Path(private, "chain.pem")).write_bytes(certificate + b"\n" + (key or b""))
                tls.load_cert_chain(chain, password="")
    except (ssl.SSLError, ValueError) as error:
        raise KubernetesCredentialsError(
            f"a certificate or key of the context {context.name!r} is unusable: {error}"
        ) from None
    return tls


def _run_plugin(context: KubeContext) -> tuple[str | None, bytes, bytes, float]:
    """The token, certificate, key and time of expiry that the context's exec plugin gives."""
    plugin = context.user["exec"]
    command = [str(word) for word in (plugin["command"], *(plugin.get("args") or ()))]
    interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    environment = {item["name"]: str(item["value"]) for item in plugin.get("env") or ()}
    environment["KUBERNETES_EXEC_INFO"] = json.dumps(_plugin_request(context, interactive))
    who = f"{command[0]}, which gives the context {context.name!r} its credentials,"
    try:
        done = subprocess.run(
            command,
            env=os.environ | environment,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if interactive else subprocess.PIPE,
            timeout=_PLUGIN_TIMEOUT,
        )
    except OSError as error:
        hint = plugin.get("installHint") or "Install it, or put it on PATH."
        raise KubernetesCredentialsError(f"{who} cannot be run: {error.strerror}. {hint}") from None
    except subprocess.TimeoutExpired:
        raise KubernetesCredentialsError(f"{who} gave no answer in {_PLUGIN_TIMEOUT:.0f} s") from None
    if done.returncode:
        said = (done.stderr or b"").decode(errors="replace").strip()[-1000:]
        raise KubernetesCredentialsError(f"{who} exited with {done.returncode}. Log in again. {said}".strip())
    try:
        status = json.loads(done.stdout)["status"]
        expiry = status.get("expirationTimestamp")
        return (
            status.get("token"),
            (status.get("clientCertificateData") or "").encode(),
            (status.get("clientKeyData") or "").encode(),
            datetime.fromisoformat(expiry).timestamp() if expiry else math.inf,
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise KubernetesCredentialsError(f"{who} did not print an ExecCredential") from None


def _plugin_request(context: KubeContext, interactive: bool) -> dict[str, Any]:
    plugin, spec = context.user["exec"], dict[str, Any](interactive=interactive)
    if plugin.get("provideClusterInfo"):
        extensions = {item["name"]: item["extension"] for item in context.cluster.get("extensions") or ()}
        spec["cluster"] = {key: value for key, value in context.cluster.items() if key != "extensions"}
        spec["cluster"]["config"] = extensions.get("client.authentication.k8s.io/exec")
    return {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
