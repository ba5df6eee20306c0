"""Which cluster to talk to, and as whom: from kubeconfig files, or from inside a pod."""

import base64
import ipaddress
import os
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from aiokt._kubeconfig import SERVICE_ACCOUNT, KubeEntry, kubeconfig_files, read_kubeconfig
from aiokt._text import decode_text
from aiokt.wire.errors import KubernetesCredentialsError

_UNSUPPORTED = "auth-provider", "username", "as-uid", "as-groups", "as-user-extra"


@dataclass(frozen=True)
class KubeContext:
    """`cluster` and `user` are as in a kubeconfig, with absolute paths."""

    name: str | None  # None in a pod with no kubeconfig
    cluster: KubeEntry = field(repr=False)
    user: KubeEntry = field(repr=False)

    @property
    def server(self) -> str:
        server = str(self.cluster["server"]).strip().rstrip("/")
        return server if "://" in server else f"https://{server}"

    @property
    def server_name(self) -> str:
        """The name that the server's certificate must have."""
        return str(self.cluster.get("tls-server-name") or urlsplit(self.server).hostname)

    @property
    def proxy(self) -> str | None:
        proxy = self.cluster.get("proxy-url")
        if not proxy and self.name is not None:
            proxy = _environment_proxy(self.server)
        if proxy and not str(proxy).startswith("http://"):
            raise KubernetesCredentialsError(
                f"the proxy for {self.server} is a {urlsplit(proxy).scheme}:// one, and aiokt speaks only to "
                "http:// proxies. Use one of those, or name the gateway with `kt connect --url`."
            )
        return proxy or None


def embedded(entry: KubeEntry, key: str) -> bytes | None:
    """The content of `<key>-data`, or of the file that `key` names."""
    try:
        if data := entry.get(f"{key}-data"):
            return base64.b64decode(data)
        return decode_text(Path(entry[key]).read_bytes()).encode() if entry.get(key) else None
    except (OSError, ValueError, TypeError) as error:
        raise KubernetesCredentialsError(f"cannot read the kubeconfig's {key}: {error}") from None


def load_context(kubeconfig: str | None, name: str | None) -> KubeContext:
    """That context, or the current one."""
    paths = kubeconfig_files(kubeconfig)
    listed = os.pathsep.join(paths)
    try:
        merged = read_kubeconfig(paths)
    except ValueError as error:
        raise KubernetesCredentialsError(str(error)) from None
    if merged is None:
        if not kubeconfig and (context := _pod_context()):
            return context
        raise KubernetesCredentialsError(
            f"there is no kubeconfig at {listed}. Point KUBECONFIG at your cluster's and run `kt connect`, "
            "or work on this machine with `kt config set backend local`."
        )

    def find(section: str, wanted: object) -> KubeEntry:
        known = merged.entries[section]
        if wanted not in known:
            missing = f"no {section} {wanted!r}" if wanted else f"no current {section}"
            names = [name if name.isprintable() else repr(name) for name in map(str, known)]
            raise KubernetesCredentialsError(
                f"the kubeconfig {listed} has {missing}. It has: {', '.join(names) or 'none'}. "
                "Choose a context with `kt connect --context NAME`."
            )
        return known[wanted]

    name = name or merged.current_context
    chosen = find("context", name)
    cluster = find("cluster", chosen.get("cluster"))
    user = find("user", chosen["user"]) if chosen.get("user") else {}
    if not cluster.get("server"):
        raise KubernetesCredentialsError(f"the cluster of the context {name!r} in {listed} has no server")
    if unsupported := [key for key in _UNSUPPORTED if user.get(key)]:
        raise KubernetesCredentialsError(
            f"the context {name!r} in {listed} uses {unsupported[0]!r}, which aiokt does not support. "
            "Use a client certificate, a token or an exec plugin."
        )
    return KubeContext(str(name), cluster, user)


def _pod_context() -> KubeContext | None:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if not host or not (SERVICE_ACCOUNT / "token").exists():
        return None
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    cluster = {
        "server": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        "certificate-authority": str(SERVICE_ACCOUNT / "ca.crt"),
    }
    return KubeContext(None, cluster, {"tokenFile": str(SERVICE_ACCOUNT / "token")})


def _environment_proxy(server: str) -> str | None:
    """As kubectl has it: never for loopback, and NO_PROXY may list networks."""
    url, proxies = urlsplit(server), urllib.request.getproxies_environment()
    host = url.hostname or ""
    if urllib.request.proxy_bypass(url.netloc) or host == "localhost":
        return None
    if any(_within(host, network) for network in ["127.0.0.0/8", "::1", *proxies.get("no", "").split(",")]):
        return None
    proxy = proxies.get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _within(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False)
    except ValueError:
        return False
