"""Asking a service at http://<service>.<namespace>, from its own pod."""

import shlex

from aiokt._blocking import run
from aiokt._client.client import default_client
from support.kube import until

_ASK = """
import json, sys, urllib.request
request = urllib.request.Request(sys.argv[1], headers={"X-Aiokt-Token": sys.argv[2]})
print(json.load(urllib.request.urlopen(request, timeout=60))["status"])
"""


def health_by_name(handle):
    compute = handle.compute  # its first read blocks

    async def ask():
        async def address():
            return (await client.status(handle.service_name)).cluster_url

        client = default_client()
        words = (
            "python",
            "-c",
            _ASK,
            f"{await until(address)}/health",
            (await client._session()).address.token,
        )
        [[_, stdout, stderr]] = await compute.run_bash_async(shlex.join(words))
        return stdout.strip() or stderr

    return run(ask())
