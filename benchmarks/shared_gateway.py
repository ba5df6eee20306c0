"""A local gateway that keeps its state as one of several does, in $AIOKT_DATABASE_URL and $AIOKT_BUCKET_URL.

So PostgreSQL can be measured on the machine that its peers run on, with no cluster in between.
"""

import argparse
import socket
import sys
from dataclasses import replace
from typing import Any

from aiokt_gateway import __main__ as gateway
from aiokt_gateway.settings import GatewaySettings, SharedState

_alone = gateway._settings


def _sharing(options: argparse.Namespace, *rest: Any) -> GatewaySettings:
    with socket.create_server(("127.0.0.1", 0)) as probe:  # it tells its address before it listens
        options.port = probe.getsockname()[1]
    state = SharedState.from_environment()
    return replace(_alone(options, *rest), shared=state, address=f"127.0.0.1:{options.port}")


if __name__ == "__main__":
    gateway._settings = _sharing
    gateway.main(sys.argv[1:])
