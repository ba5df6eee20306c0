"""Commands about a gateway itself: `kt gateway` and `kt local`."""

import os
import sys
from typing import Annotated

import typer

from aiokt._config import config
from aiokt.cli import exits, output
from aiokt.cli.options import Json, add_command, add_group


def register(app: typer.Typer) -> None:
    how = {"allow_extra_args": True, "ignore_unknown_options": True}
    shown = ("kt gateway", "kt gateway --host 0.0.0.0 --port 8443 --tls-cert cert.pem --tls-key key.pem")
    add_command(app, "gateway", gateway, *shown, context_settings=how)

    local = add_group(app, "local", "Show or stop the gateway on this machine.", "kt local status")
    add_command(local, "status", local_status, "kt local status")
    add_command(local, "stop", local_stop, "kt local stop")


def gateway(
    context: typer.Context,
    host: Annotated[str | None, typer.Option(help="Where to listen; 127.0.0.1 by default.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="With 0, any free one.")] = None,
    tls_cert: Annotated[str | None, typer.Option(metavar="FILE", help="Serve HTTPS with this.")] = None,
    tls_key: Annotated[str | None, typer.Option(metavar="FILE", help="The certificate's key.")] = None,
    json_logs: Annotated[bool, typer.Option("--json-logs", help="Log one JSON object a line.")] = False,
) -> None:
    """Run this machine's gateway in the foreground.

    Other options go to `python -m aiokt_gateway`, whose --help lists them.
    """
    from aiokt.wire.host.servers import command

    given = {"--host": host, "--port": port, "--tls-cert": tls_cert, "--tls-key": tls_key}
    words = [f"{flag}={value}" for flag, value in given.items() if value is not None]
    os.execv(sys.executable, [*command("aiokt_gateway"), *words, *["--json-logs"] * json_logs, *context.args])


def local_status(as_json: Json = False) -> None:
    """Say whether it is running, and where. The exit code is 5 if it is not."""
    from aiokt._client.connection.local import gateway_status

    found = gateway_status(config.home)
    if as_json:
        output.print_json({"running": bool(found), "home": config.home, **(found or {})})
    else:
        output.print_fields(
            {"state": "running" if found else "stopped", "home": config.home, **(found or {})}
        )
    raise typer.Exit(0 if found else exits.UNREACHABLE)


def local_stop() -> None:
    """Tear down every local service and stop the gateway. Secrets and volumes stay."""
    from aiokt._client.connection.local import gateway_status, stop_gateway

    was_running = gateway_status(config.home)
    stop_gateway(config.home)
    output.say("The local gateway has stopped." if was_running else "The local gateway was not running.")
