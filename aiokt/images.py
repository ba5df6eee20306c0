"""Ready-made starting points for `kt.Image`. Each call gives a new image, to add steps to."""

import re as _re
import sys as _sys

from aiokt._resources.image import Image

__all__ = [
    "Debian",
    "Python310",
    "Python311",
    "Python312",
    "Python313",
    "Pytorch2312",
    "Ray",
    "Ubuntu",
    "debian",
    "python",
    "pytorch",
    "ray",
    "ubuntu",
]


def debian() -> Image:
    """The default: slim Debian with the caller's version of Python."""
    return Image("debian")


def ubuntu() -> Image:
    """Ubuntu 24.04 with its own Python 3.12, a compiler and common libraries. The gateway brings pip."""
    return Image("ubuntu", "buildpack-deps:24.04")


def python(version: str) -> Image:
    """The official slim image for a version such as "3.12"."""
    match = _re.fullmatch(r"(3\.?(\d+))(\.\d+)?", version) if isinstance(version, str) else None
    if not match or int(match[2]) < 11:
        raise ValueError(f"version must be text such as '3.12', and 3.11 or later, not {version!r}")
    return Image(f"python3{match[2]}", f"python:3.{match[2]}{match[3] or ''}-slim")


def ray(version: str = "latest") -> Image:
    """Ray's own image, for the caller's version of Python unless `version` names one."""
    # In Ray's tags the Python comes before the platform: 2.50.0-py312-gpu.
    python = "-py{}{}".format(*_sys.version_info)
    tag = version if "-py" in version else _re.sub(r"(?=-(cpu|gpu|cu\d|aarch64))|$", python, version, count=1)
    return Image("ray", f"rayproject/ray:{tag}")


def pytorch(version: str = "24.12-py3") -> Image:
    """NVIDIA's PyTorch image. Releases before 24.11 have too old a Python."""
    if _re.match(r"\d\d\.\d\d", version) and version[:5] < "24.11":
        raise ValueError(f"NVIDIA's PyTorch {version} has Python 3.10 or older; use '24.11-py3' or later")
    return Image("pytorch", f"nvcr.io/nvidia/pytorch:{version}")


Debian = debian
Ubuntu = ubuntu
Ray = ray


def Python310() -> Image:
    """Raises, since aiokt needs Python 3.11."""
    return python("3.10")


def Python311() -> Image:
    return python("3.11")


def Python312() -> Image:
    return python("3.12")


def Python313() -> Image:
    return python("3.13")


def Pytorch2312() -> Image:
    """Raises, since that release has Python 3.10."""
    return pytorch("23.12-py3")
