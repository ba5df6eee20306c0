"""Large values between processes of one user on one Linux machine, with a single copy.

The sender fills an anonymous memory file, and the receiver maps it through /proc. The file has no
name on any disk, so the kernel frees it when both have let go, however they end.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import mmap
import os
import re
import secrets
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from aiokt.wire.errors import CallLost, ProtocolError

SHARE_FROM = 4 * 1024 * 1024
_TICKET = re.compile(r"(\d+):(\d+):([0-9a-f]{32})")


@functools.cache
def host_identity() -> str | None:
    """Equal in two processes exactly when they can share memory. None if this one cannot."""
    if sys.platform == "linux" and os.environ.get("AIOKT_SHARED_MEMORY") != "0":
        with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
            os.close(os.memfd_create("aiokt"))
            # A process that has changed its user is closed to others, which shows in this owner.
            if os.stat("/proc/self/fd").st_uid == os.getuid():
                spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user")]
                return hashlib.sha256(
                    f"{boot.read()}{spaces}{os.getuid()}:{os.getgid()}".encode()
                ).hexdigest()
    return None


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Where each part starts, on a page of its own, and then where the last one ends."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
    return offsets


class Offer:
    """A copy of `parts`, which `ticket` opens for as long as this object lives. Making one blocks."""

    ticket: str

    def __init__(self, parts: Sequence[memoryview]) -> None:
        if sys.platform != "linux":
            raise OSError("memory files need Linux")
        secret, offsets = secrets.token_hex(16), _offsets([len(part) for part in parts])
        descriptor = os.memfd_create(f"aiokt-{secret}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, offsets[-1])
        for part, offset in zip(parts, offsets, strict=False):
            written = 0
            while written < len(part):
                written += os.pwrite(descriptor, part[written:], offset + written)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE)
        self.ticket = f"{os.getpid()}:{descriptor}:{secret}"


def claim(ticket: str, sizes: Sequence[int]) -> list[bytes | memoryview]:
    """The parts that a ticket stands for. They are writable, and what is written stays private."""
    found, offsets = _TICKET.fullmatch(ticket), _offsets(sizes)
    if found is None or not offsets[-1]:
        raise ProtocolError("a ticket for shared memory is malformed")
    path, name = f"/proc/{found[1]}/fd/{found[2]}", f"/memfd:aiokt-{found[3]} (deleted)"
    try:
        # The secret in the name keeps a ticket from opening any other file.
        if os.readlink(path) != name:
            raise FileNotFoundError(path)
        with open(path, "rb", buffering=0) as file:
            if (
                os.readlink(f"/proc/self/fd/{file.fileno()}") != name
                or file.seek(0, os.SEEK_END) != offsets[-1]
            ):
                raise FileNotFoundError(path)
            memory = _map(file.fileno(), offsets[-1])
    except OSError as error:
        raise CallLost(
            f"a value in shared memory cannot be opened ({error.strerror or 'its sender has gone'}); "
            "AIOKT_SHARED_MEMORY=0 sends values over sockets"
        ) from None
    return [memory[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]


def _map(descriptor: int, size: int) -> memoryview:
    # mmap.mmap would keep a descriptor open for every value that the user holds on to.
    library = _c_library()
    address = library.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    region = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(region, library.munmap, address, size).atexit = False
    return memoryview(region).cast("B")


@functools.cache
def _c_library() -> Any:
    library, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, number, number, number, ctypes.c_long]
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library
