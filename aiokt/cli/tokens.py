"""`kt token`: the token in use, and those that a namespace has."""

import enum
from typing import Annotated

import typer

from aiokt._config import config
from aiokt.cli import output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, Yes, add_command, examples
from aiokt.wire.errors import AuthError, CallLost

TokenName = Annotated[str, typer.Argument(metavar="NAME", help="What the token is known by.")]


class Scope(enum.StrEnum):
    call = "call"
    deploy = "deploy"


def register(app: typer.Typer) -> None:
    usage = 'curl -H "Authorization: Bearer $(kt token)" -d \'{"args": [1, 2]}\' "$ENDPOINT"'
    tokens = typer.Typer(epilog=examples(usage, "kt token create web --scope call"), rich_markup_mode=None)
    tokens.callback(invoke_without_command=True)(token_in_use)
    app.add_typer(tokens, name="token")
    add_command(tokens, "create", create_token, "kt token create ci --scope deploy")
    add_command(tokens, "list", list_tokens, "kt token list")
    add_command(tokens, "revoke", revoke_token, "kt token revoke ci")


def token_in_use(context: typer.Context, namespace: Namespace = None, as_json: Json = False) -> None:
    """Print the token in use, or manage tokens."""
    from aiokt._blocking import run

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
    from aiokt._blocking import run

    output.confirm(f"Revoke the token {name} of {config.namespace}?", yes)
    in_use = run(_revoke(name))
    output.say(f"Revoked {name}.")
    if in_use:
        output.note("That was the token in use here. On a cluster, `kt install` makes a new default one.")


async def _revoke(name: str) -> bool:
    """Whether it was this connection's own token. The gateway then hangs up before it can answer."""
    try:
        await client()._operate("tokens.revoke", {"name": name})
    except CallLost:
        try:
            remaining = await client()._operate("tokens.list", {})
        except AuthError:
            return True
        if any(token["name"] == name for token in remaining):
            raise
    return False


def _print_token(token: str, as_json: bool) -> None:
    if as_json:
        output.print_json({"token": token})
    else:
        output.say(token)
