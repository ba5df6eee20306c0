"""Kubeconfigs for other users and other ways of logging in."""

import json
import sys

import yaml

_PLUGIN = """
import datetime, json, pathlib, sys
here = pathlib.Path(sys.argv[1])
with open(here / "runs", "a") as runs:
    runs.write(".")
token, lifetime = json.loads((here / "issuing").read_text())
expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=lifetime)
print(json.dumps({"status": {"token": token, "expirationTimestamp": expiry.isoformat()}}))
"""


def write_kubeconfig(path, cluster, user):
    document = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    }
    path.write_text(yaml.safe_dump(document))
    return path


class ExecPlugin:
    """A real program that issues the token it is told to, and counts its runs."""

    def __init__(self, directory, token, lifetime):
        self.directory = directory
        self.user = {"exec": {"command": sys.executable, "args": ["-S", "-c", _PLUGIN, str(directory)]}}
        self.issue(token, lifetime)

    def issue(self, token, lifetime):
        (self.directory / "issuing").write_text(json.dumps([token, lifetime]))

    @property
    def runs(self):
        return len((self.directory / "runs").read_text())


def service_account_token(installation, name, roles_in=()):
    """A new user, with the role for aiokt's users in each namespace of `roles_in`."""
    api, home = installation.api, installation.namespace
    api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": home}})
    for namespace in roles_in:
        api.create(
            {
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "RoleBinding",
                "metadata": {"name": name, "namespace": namespace},
                "roleRef": {"kind": "Role", "name": "aiokt-user"},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": home}],
            }
        )
    path = f"/api/v1/namespaces/{home}/serviceaccounts/{name}/token"
    return api.request("POST", path, {"spec": {}})["status"]["token"]
