"""The command of a service's container: find a Python, and give it the boot script."""

from pathlib import Path

from aiokt.wire.schema.spec import ImageSpec

CANNOT_BOOT = 78  # the exit code that says that trying again will not help

_BOOT = Path(__file__).with_name("boot.py").read_text()
_FIND_PYTHON = f"""\
boot=$1; shift
for python do
  command -v "$python" >/dev/null || continue
  "$python" -S -c 'import sys; sys.exit(sys.version_info < (3, 11))' && exec "$python" -P -c "$boot"
  found=${{found:-"$python is $("$python" -V 2>&1)"}}
done
echo "The image has no usable Python: ${{found:-none of these is there: $*}}." \\
  "aiokt needs 3.11 or later. Use another image, or set Image(python_path=...)." >&2
exit {CANNOT_BOOT}
"""


def command(image: ImageSpec) -> list[str]:
    usual = ["python3", "python", "python3.14", "python3.13", "python3.12", "python3.11"]
    return [
        "/bin/sh",
        "-c",
        _FIND_PYTHON,
        "aiokt",
        _BOOT,
        *([image.python_path] if image.python_path else usual),
    ]
