"""Limits outlast a gateway, and one that cannot enforce them takes no such token."""

import base64
import json
import os
import subprocess
import sys

import httpx
import pytest

from aiokt._client.connection.local import gateway_status, stop_gateway
from aiokt.wire.schema import cluster
from aiokt.wire.schema.tokens import TokenLimits
from aiokt_gateway.backends.base import Token
from aiokt_gateway.backends.kubernetes.access import stored_token, token_in
from aiokt_gateway.backends.kubernetes.objects import metadata, secret
from support.command import Kt
from support.faults.last_release import LastRelease

KEY = Token("shop", "ml", "call", "kt_a", TokenLimits(("model",), 2e9, "50/s"))
EXPIRING = Token("ci", "ml", "deploy", "kt_b", TokenLimits(expires=2e9))
PLAIN = Token("web", "ml", "call", "kt_c")
_READ_SECRETS = """
import json, sys, types, unittest.mock

sys.modules["aiokt_gateway.backends.kubernetes.api"] = unittest.mock.Mock()  # its library is ours no longer
from aiokt_gateway.backends.kubernetes.access import Access

tokens = [Access._token(types.SimpleNamespace(_namespace="ml"), each) for each in json.loads(sys.argv[1])]
print(*(token.name for token in tokens if token))
"""


@pytest.fixture(scope="module")
def last_release(tmp_path_factory):
    return LastRelease(tmp_path_factory.mktemp("release"))


def secret_of(token):
    return secret(metadata(cluster.TOKEN_PREFIX + token.name, cluster.TOKEN_KIND), stored_token(token))


def test_a_secret_keeps_limits_and_the_last_release_takes_no_token_that_has_any(last_release):
    secrets = list(map(secret_of, tokens := [KEY, EXPIRING, PLAIN]))
    assert [token_in(each, "ml") for each in secrets] == tokens
    command = [sys.executable, "-P", "-c", _READ_SECRETS, json.dumps(secrets)]
    assert subprocess.check_output(command, env=last_release._environment(os.environ), text=True) == "web\n"


@pytest.mark.parametrize("limits", ["", "{", "[]", '{"services": "model"}', '{"addresses": ["10.0.0.1"]}'])
def test_a_secret_whose_limits_are_damaged_or_of_a_later_release_is_no_token(limits):
    item = secret_of(KEY)
    item["data"]["limits"] = base64.b64encode(limits.encode()).decode()
    assert token_in(item, "ml") is None


def test_a_local_key_outlasts_its_gateway_and_the_last_releases_refuses_it(tmp_path, last_release):
    kt = Kt(tmp_path, AIOKT_HOME=str(tmp_path / "home"))

    def status_for(token):
        url = f"{gateway_status(tmp_path / 'home')['url']}/metrics"
        return httpx.get(url, headers={"X-Aiokt-Token": token}, trust_env=False, timeout=60).status_code

    try:
        assert "repeat it" in kt.refuses("token", "create", "shop", "--service", "a,b")
        made = kt("token", "create", "shop", "--service", "model", "--expires", "90d", "--rate-limit", "50/s")
        key, plain = made.stdout.strip(), kt("token", "create", "web").stdout.strip()
        assert "no service model yet" in made.stderr
        stop_gateway(tmp_path / "home")
        last_release.kt(os.environ | kt.variables, "list")
        assert (status_for(key), status_for(plain)) == (401, 200)
        assert "earlier release" in kt.refuses("token", "create", "other", "--expires", "1h", code=1)
        stop_gateway(tmp_path / "home")
        assert "shop call model 50/s in 89d" in " ".join(kt("token", "list").stdout.split())
        assert (status_for(key), status_for(plain)) == (403, 200)
    finally:
        stop_gateway(tmp_path / "home")
