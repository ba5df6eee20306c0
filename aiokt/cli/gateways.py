"""Commands about a gateway itself: gateway, local and token."""

import enum
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from aiokt._config import config
from aiokt.cli import exits, output
from aiokt.cli.options import Json, Namespace, Yes, add_command, add_group, examples

if TYPE_CHECKING:
    from aiokt._client.client import AsyncClient
    from aiokt.wire.status import ServiceStatus

TokenName = Annotated[str, typer.Argument(metavar="NAME", help="What the token is known by.")]


class Scope(enum.StrEnum):
    call = "call"
    deploy = "deploy"


def register(app: typer.Typer) -> None:
    how = {"allow_extra_args": True, "ignore_unknown_options": True}
    shown = ("kt gateway", "kt gateway --host 0.0.0.0 --port 8443 --tls-cert cert.pem --tls-key key.pem")
    add_command(app, "gateway", gateway, *shown, context_settings=how)

    local = add_group(app, "local", "Show or stop the gateway on this machine.", "kt local status")
    add_command(local, "status", local_status, "kt local status")
    add_command(local, "stop", local_stop, "kt local stop")

    usage = 'curl -H "Authorization: Bearer $(kt token)" -d \'{"args": [1, 2]}\' "$ENDPOINT"'
    tokens = typer.Typer(epilog=examples(usage, "kt token create web --scope call"), rich_markup_mode=None)
    tokens.callback(invoke_without_command=True)(token_in_use)
    app.add_typer(tokens, name="token")
    add_command(tokens, "create", create_token, "kt token create ci --scope deploy")
    add_command(tokens, "list", list_tokens, "kt token list")
    add_command(tokens, "revoke", revoke_token, "kt token revoke ci")


def client() -> "AsyncClient":
    from aiokt._client.client import default_client

    return default_client()


async def running_services() -> list["ServiceStatus"]:
    """The services, without starting a local gateway only to ask it."""
    from aiokt._client.local import gateway_status

    if config.backend == "local" and not config.api_url and not gateway_status(config.home):
        return []
    return await client().services()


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
    from aiokt.wire.launch import command

    given = {"--host": host, "--port": port, "--tls-cert": tls_cert, "--tls-key": tls_key}
    words = [f"{flag}={value}" for flag, value in given.items() if value is not None]
    os.execv(sys.executable, [*command("aiokt_gateway"), *words, *["--json-logs"] * json_logs, *context.args])


def local_status(as_json: Json = False) -> None:
    """Say whether it is running, and where. The exit code is 5 if it is not."""
    from aiokt._client.local import gateway_status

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
    from aiokt._client.local import gateway_status, stop_gateway

    was_running = gateway_status(config.home)
    stop_gateway(config.home)
    output.say("The local gateway has stopped." if was_running else "The local gateway was not running.")


def token_in_use(context: typer.Context, namespace: Namespace = None, as_json: Json = False) -> None:
    """Print the token in use, or manage tokens."""
    from aiokt._client.blocking import run

    if context.invoked_subcommand is None:
        _print_token(run(client()._locator.locate(config.namespace)).token, as_json)


async def create_token(
    name: TokenName,
    scope: Annotated[Scope, typer.Option(help="deploy lets its holder run any code.")] = Scope.call,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Make a token for one namespace, and print it."""
    _print_token(await client()._operate("tokens.create", {"name": name, "scope": scope.value}), as_json)


async def list_tokens(namespace: Namespace = None, as_json: Json = False) -> None:
    """List the tokens' names and scopes."""
    tokens = await client()._operate("tokens.list", {})
    if as_json:
        output.print_json(tokens)
    else:
        output.print_table(("name", "scope"), [(token["name"], token["scope"]) for token in tokens])


def revoke_token(name: TokenName, yes: Yes = False, namespace: Namespace = None) -> None:
    """Make a token stop working."""
    from aiokt._client.blocking import run

    output.confirm(f"Revoke the token {name} of {config.namespace}?", yes)
    run(client()._operate("tokens.revoke", {"name": name}))
    output.say(f"Revoked {name}.")


def _print_token(token: str, as_json: bool) -> None:
    if as_json:
        output.print_json({"token": token})
    else:
        output.say(token)
