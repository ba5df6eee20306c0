"""Reaching the gateway as different users, and what each is told when that cannot work."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import pytest

import aiokt as kt
from aiokt._client.connection.cluster import ClusterLocator
from aiokt._cluster.lookups import namespace_token
from aiokt.wire.transport.dial import Rejected, dial
from support.kubeconfigs import ExecPlugin, service_account_token, write_kubeconfig

pytestmark = [pytest.mark.cluster, pytest.mark.anyio]


@pytest.fixture(scope="module")
def user_token(cluster):
    return service_account_token(cluster, "user", [cluster.namespace, cluster.install_namespace])


@pytest.fixture
def log_in(cluster, tmp_path, monkeypatch):
    def log_in(user, **changes):
        path = write_kubeconfig(tmp_path / "config", cluster.api.context.cluster | changes, user)
        monkeypatch.setenv("AIOKT_KUBECONFIG", str(path))

    return log_in


async def services(**options):
    async with kt.AsyncClient(**options) as client:
        return await client.services()


async def open_channel(address):
    link, _ = await dial(address.url, headers=address.headers, tls=address.tls, **address.socket_options)
    link.close()


async def test_the_role_for_users_is_enough_and_opens_no_other_namespace(cluster, log_in, user_token):
    log_in({"token": user_token})
    assert await services() == []
    with pytest.raises(kt.KubernetesCredentialsError, match=f"--namespace {cluster.other_namespace} --role"):
        await services(namespace=cluster.other_namespace)


async def test_a_user_with_no_rights_is_told_what_to_ask_for(cluster, log_in):
    log_in({"token": service_account_token(cluster, "stranger")})
    with pytest.raises(kt.KubernetesCredentialsError, match=f"{cluster.install_namespace} --role aiokt-user"):
        await services()


async def test_credentials_that_the_cluster_refuses(log_in):
    log_in({"token": "long-expired"})
    with pytest.raises(kt.KubernetesCredentialsError, match="Log in to the cluster again"):
        await services()


async def test_no_gateway(cluster, monkeypatch):
    monkeypatch.setenv("AIOKT_INSTALL_NAMESPACE", cluster.other_namespace)
    with pytest.raises(kt.GatewayUnavailable, match=r"no aiokt gateway .* Run `kt install`"):
        await services()


async def test_a_namespace_that_is_not_enrolled(cluster):
    with pytest.raises(kt.AuthError, match=f"kt install --namespace {cluster.namespace}-new"):
        await services(namespace=f"{cluster.namespace}-new")


async def test_one_namespaces_token_is_refused_in_another(cluster, monkeypatch):
    monkeypatch.setenv("AIOKT_TOKEN", namespace_token(cluster.api, cluster.other_namespace))
    assert await services(namespace=cluster.other_namespace) == []
    with pytest.raises(kt.AuthError):
        await services(namespace=cluster.namespace)


async def test_a_plugins_short_tokens_are_renewed_once_for_a_hundred(cluster, log_in, user_token, tmp_path):
    plugin = ExecPlugin(tmp_path, user_token, lifetime=2)
    log_in(plugin.user)
    locator = ClusterLocator()
    async with kt.AsyncClient() as client:
        await client.services()
        await locator.locate(cluster.namespace)
        plugin.issue(user_token, lifetime=3600)
        runs = plugin.runs
        await asyncio.sleep(2)  # the passing of time is what is tested
        addresses = await asyncio.gather(*(locator.locate(cluster.namespace) for _ in range(100)))
        assert await client.services() == []
    assert plugin.runs == runs + 1
    await open_channel(addresses[-1])


async def test_a_token_file_that_is_rewritten_is_read_again(cluster, log_in, user_token, tmp_path):
    (token := tmp_path / "token").write_text("withdrawn")
    log_in({"tokenFile": str(token)})
    locator = ClusterLocator()
    with pytest.raises(kt.KubernetesCredentialsError):
        await locator.locate(cluster.namespace)
    token.write_text(user_token)
    await open_channel(await locator.locate(cluster.namespace, failed=Rejected(401, "Unauthorized")))


async def test_a_server_whose_certificate_has_another_name_is_refused(log_in, user_token):
    log_in({"token": user_token}, **{"tls-server-name": "another.invalid"})
    with pytest.raises(kt.KubernetesCredentialsError, match="is not the server"):
        await services()


async def test_proxy_url_and_tls_server_name(cluster, log_in, user_token):
    """Only the proxy knows where cluster.invalid is, and the certificate does not have that name."""
    real, asked = urlsplit(cluster.api.context.server), []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).decode())
        far_reader, far_writer = await asyncio.open_connection(real.hostname, real.port or 443)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(tunnel, "127.0.0.1", 0)) as proxy:
        changes = {
            "server": "https://cluster.invalid",
            "tls-server-name": cluster.api.context.server_name,
            "proxy-url": f"http://me:pw@127.0.0.1:{proxy.sockets[0].getsockname()[1]}",
        }
        log_in({"token": user_token}, **changes)
        assert await services() == []
    assert asked and all("CONNECT cluster.invalid:443" in head and "bWU6cHc=" in head for head in asked)
