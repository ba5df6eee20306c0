"""Large values between processes of one user on one Linux machine, with a single copy.

The sender fills an anonymous memory file, and the receiver maps it through /proc. The file has no
name on any disk, so the kernel frees it when both have let go, however they end.
"""

import concurrent.futures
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
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aiokt.wire.errors import CallLost, ProtocolError

SHARE_FROM = 4 * 1024 * 1024
_SPARE_FILES = 4
_SPARE_SIZE = 256 * 1024 * 1024
# A spare is kept the longer, the more it would cost to make again.
_SPARE_SECONDS_PER_BYTE, _LONGEST_SPARE = 0.5 / 1024**2, 60.0
_SWEEP_EVERY = 1.0
_TWO_THREADS_FROM = 32 * 1024 * 1024
_MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_MAP_FIXED = 0x10  # on Linux and macOS
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # since few of the pages will be written
_POPULATE_READ = 22  # for madvise, since Linux 5.14
_CLOSE_ON_EXEC = 1  # for memfd_create
_POPULATED = 128 * 1024 * 1024  # about 3 ms of work
_TICKET = re.compile(r"(\d+):(\d+):([0-9a-f]{32})")


@functools.cache
def host_identity() -> str | None:
    """Equal in two processes exactly when they can share memory. None if this one cannot."""
    if sys.platform == "linux" and os.environ.get("AIOKT_SHARED_MEMORY") != "0":
        with contextlib.suppress(OSError, CallLost), open("/proc/sys/kernel/random/boot_id") as boot:
            # A process that has changed its user is closed to others, which shows in this owner.
            if os.stat("/proc/self/fd").st_uid == os.getuid() and _mappings_hold_locks():
                spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user")]
                return hashlib.sha256(
                    f"{boot.read()}{spaces}{os.getuid()}:{os.getgid()}".encode()
                ).hexdigest()
    return None


def _mappings_hold_locks() -> bool:
    """True of Linux. Under a sandbox that only imitates it, a value in use might be overwritten."""
    file = _MemoryFile()
    file.fill([memoryview(b"?")])
    held = claim(file.ticket, [1])
    return bool(held) and file.is_mapped()


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Where each part starts, on a page of its own, and then where the last one ends."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
    return offsets


def _address_of(view: memoryview) -> int:
    """Valid while the view is. `from_buffer` would refuse one that is read-only."""
    py_buffer = (ctypes.c_void_p * 16)()  # its first field is the address
    # By index, since other libraries set argument types on the attributes.
    ctypes.pythonapi["PyObject_GetBuffer"](ctypes.py_object(view), py_buffer, 0)
    address = py_buffer[0] or 0
    ctypes.pythonapi["PyBuffer_Release"](py_buffer)
    return address


def _copy(target: int, source: int, size: int) -> None:
    """Unlike a slice, this lets go of the GIL. A large piece bypasses the cache, at twice the speed."""
    half = size // 2 if size >= _TWO_THREADS_FROM else 0
    helper = threading.Thread(target=ctypes.memmove, args=(target, source, half), name="aiokt-half")
    try:
        if half:
            helper.start()
    except RuntimeError:  # Python is exiting, or the system allows no more threads
        half = 0
    ctypes.memmove(target + half, source + half, size - half)
    if half:
        helper.join()


class _MemoryFile:
    spare_until = 0.0

    def __init__(self) -> None:
        secret = secrets.token_hex(16)
        self.descriptor: int = _create_file(f"aiokt-{secret}")
        weakref.finalize(self, os.close, self.descriptor)
        self.ticket: str = f"{os.getpid()}:{self.descriptor}:{secret}"
        self.size: int = 0
        self._mapping: mmap.mmap | None = None

    def fill(self, parts: Sequence[memoryview]) -> None:
        *offsets, size = _offsets([len(part) for part in parts])
        # A mapping is the faster way in, but only to pages that exist: with no memory for more, it kills.
        write = self._overwrite if size == self.size else self._write
        if size != self.size:
            self._mapping, self.size = None, size
            os.ftruncate(self.descriptor, size)
        for part, offset in zip(parts, offsets, strict=True):
            written = 0
            while written < len(part):
                written += write(part[written:], offset + written)

    def _write(self, data: memoryview, offset: int) -> int:
        return os.pwrite(self.descriptor, data, offset)

    def _overwrite(self, data: memoryview, offset: int) -> int:
        if self._mapping is None:
            self._mapping = mmap.mmap(self.descriptor, self.size, mmap.MAP_SHARED | _MAP_POPULATE)
        with memoryview(self._mapping)[offset : offset + len(data)] as room:
            _copy(_address_of(room), _address_of(data), len(room))
        return len(data)

    def is_mapped(self) -> bool:
        """A receiver's lock lasts as long as its mapping, also in the processes that it forks."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False


class _Spares:
    """Files that have been claimed. To fill one again is faster than to fill a new one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: deque[_MemoryFile] = deque(maxlen=_SPARE_FILES)
        self._expiring = False

    def add(self, file: _MemoryFile) -> None:
        file.spare_until = time.monotonic() + min(file.size * _SPARE_SECONDS_PER_BYTE, _LONGEST_SPARE)
        with self._lock:
            if not self._expiring:  # by a thread, since the event loop may stop at any time
                try:
                    threading.Thread(target=self._expire, name="aiokt-spares", daemon=True).start()
                except RuntimeError:  # Python is exiting, or the system allows no more threads
                    return
                self._expiring = True
            self._files.append(file)

    def take(self, size: int) -> _MemoryFile | None:
        with self._lock:
            free = (file for file in self._files if not file.is_mapped())
            if closest := min(free, key=lambda file: abs(file.size - size), default=None):
                self._files.remove(closest)
        return closest

    def _expire(self) -> None:
        while self._drop_due():
            time.sleep(_SWEEP_EVERY)

    def _drop_due(self) -> bool:
        """Gives whether any is left. Those that go are closed outside the lock, since that takes a while."""
        with self._lock:
            now, before = time.monotonic(), list(self._files)
            self._files = deque((file for file in before if file.spare_until > now), _SPARE_FILES)
            self._expiring = bool(self._files)
            return self._expiring


_spares = _Spares()
os.register_at_fork(after_in_child=_spares.__init__)  # type: ignore[misc]


class SharedCopy:
    """A copy of `parts`, which `ticket` opens for as long as this object lives. Making one blocks."""

    def __init__(self, parts: Sequence[memoryview]) -> None:
        self._file = _spares.take(sum(map(len, parts))) or _MemoryFile()
        self._file.fill(parts)
        self.ticket = self._file.ticket

    def claimed(self) -> None:
        """All who were sent the ticket have used it, so once they let go the file may hold another value."""
        if self._file.size <= _SPARE_SIZE:
            _spares.add(self._file)


def offer_soon(parts: Sequence[memoryview]) -> "concurrent.futures.Future[SharedCopy]":
    """Make an offer in another thread. It fails if there is no memory or no thread for it."""
    try:
        return _copiers().submit(SharedCopy, parts)
    except RuntimeError as error:
        refused: concurrent.futures.Future[SharedCopy] = concurrent.futures.Future()
        refused.set_exception(OSError(str(error)))
        return refused


@functools.cache
def _copiers() -> concurrent.futures.Executor:
    """Not the loop's own executor: the program may have filled that with work that waits for this value."""
    return concurrent.futures.ThreadPoolExecutor(thread_name_prefix="aiokt-copy")


os.register_at_fork(after_in_child=_copiers.cache_clear)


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
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            memory = _map(file.fileno(), offsets[-1])
    except OSError as error:
        raise CallLost(
            f"a value in shared memory cannot be opened ({error.strerror or 'its sender has gone'}); "
            "AIOKT_SHARED_MEMORY=0 sends values over sockets"
        ) from None
    return [memory[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]


def _create_file(name: str) -> int:
    # Not os.memfd_create, which a Python built for old systems lacks, as conda-forge's does.
    if not hasattr(_c_library(), "memfd_create"):
        raise OSError("this system has no memory files")
    descriptor: int = _c_library().memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise _c_error()
    return descriptor


def map_side_by_side(files: Sequence[tuple[Path, int]]) -> memoryview:
    """These files, of these sizes, as one buffer. It is writable, and what is written stays private.

    Every file but the last is a whole number of pages.
    """
    if not files:
        return memoryview(b"")
    address, memory = _new_region(-1, sum(size for _, size in files), mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    for path, size in files:
        with open(path, "rb", buffering=0) as file:
            if file.seek(0, os.SEEK_END) != size:  # to read past its end would kill this process
                raise FileNotFoundError(f"{path} has been cut short")
            _mmap(address, size, _MAP_FIXED | _MAP_NORESERVE, file.fileno())
        address += size
    return memory


def _map(descriptor: int, size: int) -> memoryview:
    address, memory = _new_region(descriptor, size, 0)
    _c_library().madvise(address, min(size, _POPULATED), _POPULATE_READ)  # far cheaper than a fault at a time
    return memory


def _new_region(descriptor: int, size: int, flags: int) -> tuple[int, memoryview]:
    # mmap.mmap would keep a descriptor open for every value that the user holds on to.
    address = _mmap(None, size, flags, descriptor)
    region = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(region, _c_library().munmap, address, size).atexit = False
    return address, memoryview(region).cast("B")


def _mmap(address: int | None, size: int, flags: int, descriptor: int) -> int:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    mapped: int = _c_library().mmap(address, size, access, mmap.MAP_PRIVATE | flags, descriptor, 0)
    if mapped == ctypes.c_void_p(-1).value:
        raise _c_error()
    return mapped


def _c_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _c_library() -> Any:
    library, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, number, number, number, ctypes.c_long]
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, number]
    return library
