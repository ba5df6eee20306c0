"""`kt volumes`: storage that outlives services."""

from typing import TYPE_CHECKING, Annotated

import typer

from aiokt.cli import output
from aiokt.cli.options import Json, Namespace, Yes, add_command, add_group

if TYPE_CHECKING:
    from aiokt._resources.volume import Volume

Name = Annotated[str, typer.Argument(metavar="NAME", help="The volume's name.")]
Destination = Annotated[
    str | None, typer.Argument(metavar="[DEST]", help="The copy's path, or its folder with a trailing '/'.")
]


def register(app: typer.Typer) -> None:
    group = add_group(app, "volumes", "Manage storage that outlives services.", "kt volumes create weights")
    add_command(group, "list", list_volumes, "kt volumes list")
    add_command(group, "create", create, "kt volumes create weights --size 50Gi")
    add_command(group, "upload", upload, "kt volumes upload weights ./llama models/")
    add_command(group, "download", download, "kt volumes download weights checkpoints/last.pt")
    add_command(group, "ls", list_files, "kt volumes ls weights checkpoints")
    add_command(group, "rm", remove_files, "kt volumes rm weights checkpoints --recursive")
    add_command(group, "ssh", ssh, "kt volumes ssh weights")
    add_command(group, "delete", delete, "kt volumes delete weights --yes")


def list_volumes(namespace: Namespace = None, as_json: Json = False) -> None:
    """List the volumes."""
    from aiokt._resources.access import operate
    from aiokt._resources.volume import FIELDS

    found = sorted(operate("volumes.list"), key=lambda volume: volume["name"])
    volumes = [{field: volume.get(field) for field in FIELDS} for volume in found]
    if as_json:
        output.print_json(volumes)
    else:
        output.print_table(FIELDS, [list(volume.values()) for volume in volumes])


def create(
    name: Name,
    size: Annotated[str, typer.Option(help="Such as 500Mi or 1Ti.")] = "10Gi",
    storage_class: Annotated[str | None, typer.Option(help="By default, the cluster's.")] = None,
    access_mode: Annotated[str | None, typer.Option(help="By default, the widest on offer.")] = None,
    mount_path: Annotated[str | None, typer.Option(help="By default, /ktfs/NAME.")] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Create a volume, unless it exists."""
    from aiokt._resources.volume import Volume

    Volume(name, size, storage_class, mount_path, access_mode).create()
    volume = _existing(name)
    if as_json:
        output.print_json(volume.config())
    else:
        output.say(f"The volume {name} has {volume.size}, and mounts at {volume.mount_path}")


def upload(
    name: Name,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A file or folder here.")],
    dest: Destination = None,
    namespace: Namespace = None,
) -> None:
    """Copy a file or folder into a volume."""
    _existing(name).upload(source, dest)
    output.say(f"Uploaded {source} to the volume {name}")


def download(
    name: Name,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A path in the volume; '.' is all of it.")],
    dest: Destination = None,
    namespace: Namespace = None,
) -> None:
    """Copy a file or folder out of a volume."""
    output.say(f"Downloaded {_existing(name).download(source, dest)}")


def list_files(
    name: Name,
    path: Annotated[str, typer.Argument(metavar="[PATH]", help="A folder or a file in the volume.")] = ".",
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List the files in a volume."""
    entries = _existing(name).ls(path)
    if as_json:
        output.print_json(entries)
    else:
        rows = [
            [each["name"], None if each["is_directory"] else output.size(each["size"])] for each in entries
        ]
        output.print_table(["name", "size"], rows)


def remove_files(
    name: Name,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file or a folder in the volume.")],
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="A folder with all in it.")] = False,
    namespace: Namespace = None,
) -> None:
    """Remove a file or a folder from a volume."""
    _existing(name).rm(path, recursive)
    output.say(f"Removed {path} from the volume {name}")


def ssh(
    name: Name,
    image: Annotated[str | None, typer.Option(help="The container image to use.")] = None,
    namespace: Namespace = None,
) -> None:
    """Open a shell in a short-lived pod that mounts a volume."""
    raise typer.Exit(_existing(name).ssh(image))


def delete(name: Name, namespace: Namespace = None, yes: Yes = False) -> None:
    """Delete a volume with all its files."""
    volume = _existing(name)
    output.confirm(f"Delete the volume {name} with all its files?", yes)
    volume.delete()
    output.say(f"Deleted the volume {name}")


def _existing(name: str) -> "Volume":
    from aiokt._resources.volume import Volume

    return Volume.from_name(name)
