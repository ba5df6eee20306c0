"""`kt config`: the settings in `$AIOKT_HOME/config.yaml`."""

from typing import Annotated

import typer

from aiokt._config import Listed, config
from aiokt.cli import output
from aiokt.cli.options import Json, add_command, add_group


def _keys(incomplete: str) -> list[str]:
    return [row.key for row in config.listing() if row.key.startswith(incomplete)]


Key = Annotated[str, typer.Argument(metavar="KEY", autocompletion=_keys, help="The setting's name.")]


def register(app: typer.Typer) -> None:
    group = add_group(app, "config", "Show and change settings.", "kt config set username ada")
    add_command(group, "list", list_settings, "kt config list")
    add_command(group, "get", get, "kt config get namespace")
    add_command(group, "set", save, "kt config set username ada", "kt config set token - < token.txt")
    add_command(group, "unset", unset, "kt config unset username")


def list_settings(as_json: Json = False) -> None:
    """Show every setting, and where its value comes from."""
    rows = config.listing()
    if as_json:
        output.print_json([row._asdict() for row in rows])
    else:
        output.print_table(Listed._fields, [row._replace(value=_as_typed(row.value)) for row in rows])


def get(key: Key, as_json: Json = False) -> None:
    """Print a setting's value."""
    if as_json:
        output.print_json(config.get(key))
    else:
        output.say(_as_typed(config.get(key)))


def save(
    key: Key, value: Annotated[str, typer.Argument(metavar="VALUE", help="With -, it is read from stdin.")]
) -> None:
    """Save a setting."""
    config.write({key: typer.get_text_stream("stdin").readline().strip() if value == "-" else value})
    _report(key)


def unset(key: Key) -> None:
    """Return a setting to its default."""
    config.unset(key)
    config.write()
    _report(key)


def _report(key: str) -> None:
    [row] = (row for row in config.listing() if row.key == key.strip().lower().replace("-", "_"))
    output.say(f"{row.key}: {_as_typed(row.value) or 'none'}")
    if row.source.startswith(("AIOKT_", "KT_")):
        output.warn(f"the file was changed, but the environment variable {row.source} overrides it")


def _as_typed(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.15g}"
        case list():
            return ",".join(value)
    return str(value)
