"""A folder as a dictionary: bytes are a file, text a link and None an empty folder. `name*` is executable."""

import os


def make(root, entries):
    for name, entry in entries.items():
        path = root / name.removesuffix("*")
        os.makedirs(os.path.normpath(path.parent), exist_ok=True)
        if entry is None:
            path.mkdir()
        elif isinstance(entry, str):
            path.symlink_to(entry)
        else:
            path.write_bytes(entry)
            path.chmod(0o755 if name.endswith("*") else 0o644)
    return root


def contents(root):
    found = {}
    for path in root.iterdir():
        if path.is_symlink():
            found[path.name] = os.readlink(path)
        elif path.is_file():
            found[path.name + "*" * bool(path.stat().st_mode & 0o100)] = path.read_bytes()
        else:
            found |= {f"{path.name}/{name}": each for name, each in contents(path).items()} or {
                path.name: None
            }
    return found
