"""A nameless file that all workers of one machine map, and that the kernel frees when the last of them ends."""

import ctypes
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning_hogwild.core.memory.limits import memory_left

Gather = Callable[[Any], list[Any]]  # Takes one object from every worker and gives each the list, in rank order.

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10  # The same on Linux and macOS, and missing from the mmap module.
_MADV_COLLAPSE = 25


class MemoryFile:
    """An open descriptor of the shared file."""

    def __init__(self, descriptor: int, size: int) -> None:
        status = os.fstat(descriptor)
        self.descriptor, self.size, self.identity = descriptor, size, (status.st_dev, status.st_ino)
        self.close = weakref.finalize(self, os.close, descriptor)


class Window:
    """A mapping of the file that keeps its address when it turns from shared to private and back."""

    def __init__(self, file: MemoryFile) -> None:
        self._file = file
        room = mmap.mmap(-1, file.size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ | mmap.PROT_WRITE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(room))
        skip = -start % _HUGE_PAGE  # Huge pages need this alignment.
        self.address = start + skip
        self.bytes = memoryview(room)[skip : skip + file.size]
        self.remap(mmap.MAP_SHARED)

    def holds(self, address: int) -> bool:
        return 0 <= address - self.address < len(self.bytes)

    def remap(self, visibility: int) -> None:
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
        access, file = mmap.PROT_READ | mmap.PROT_WRITE, self._file
        if call(self.address, file.size, access, visibility | _MAP_FIXED, file.descriptor, 0) != self.address:
            reason = os.strerror(ctypes.get_errno())
            raise RuntimeError(f"Hogwild could not map {file.size:,} bytes ({reason}). Free some memory.")

    def use_huge_pages(self) -> None:
        """Asks Linux to move the file to huge pages, which makes scattered rows quicker to reach. It may decline."""
        if sys.platform == "linux" and self._file.size >= _HUGE_PAGE:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(self.address), ctypes.c_size_t(self._file.size), _MADV_COLLAPSE)


def share_memory(size: int, rank: int, gather: Gather, *, reserve: bool = True) -> MemoryFile:
    """Gives every worker the same ``size`` zeroed bytes. All workers call it, and all raise if one fails."""
    size = max(size, mmap.PAGESIZE)
    problems = []
    for create in (_create_memfd, _create_file):
        try:
            return _hand_out(partial(create, size, size * reserve), size, rank, gather, reserve=reserve)
        except OSError as error:
            problems.append(str(error))
    raise RuntimeError(
        f"Hogwild needs {size:,} bytes of shared memory and could not get them ({'; '.join(dict.fromkeys(problems))}). "
        "Free some memory, or set TMPDIR to a folder with that much room which all workers can reach."
    )


def _hand_out(
    create: Callable[[], tuple[MemoryFile, str]], size: int, rank: int, gather: Gather, *, reserve: bool
) -> MemoryFile:
    """Rank 0 creates the file, and the others open it by its path."""
    file, path, problem = None, "", None
    try:
        if rank == 0:
            file, path = create()
            os.fchmod(file.descriptor, 0o600)
            (_reserve if reserve else os.ftruncate)(file.descriptor, size)
    except OSError as error:
        problem = str(error)
    try:
        path, identity, problem = gather((path, file and file.identity, problem))[0]
        if file is None and not problem:
            try:
                file = MemoryFile(os.open(path, os.O_RDWR), size)
                if file.identity != identity:  # The same path in another container.
                    problem = f"rank {rank} sees another file at {path}"
            except OSError as error:
                problem = f"rank {rank}: {error}"
        if problem := next(filter(None, gather(problem)), None):
            if file:
                file.close()
            raise OSError(problem)
    finally:
        if rank == 0 and path and not path.startswith("/proc/"):
            os.unlink(path)
    assert file is not None
    return file


def _create_memfd(size: int, needed: int) -> tuple[MemoryFile, str]:
    """Memory that doesn't count against the size of /dev/shm, and that only this user can reach through /proc."""
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no memfd")
    _require_room_in_container(needed)
    if needed > (free := _free_memory()):  # Asking anyway would wake the out-of-memory killer.
        raise OSError(f"{free:,} bytes of memory are free")
    descriptor = os.memfd_create("lightning_hogwild")
    return MemoryFile(descriptor, size), f"/proc/{os.getpid()}/fd/{descriptor}"


def _create_file(size: int, needed: int) -> tuple[MemoryFile, str]:
    _require_room_in_container(needed)  # The file's pages count too, and for good if the folder is a tmpfs.
    if needed > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise OSError(f"{free:,} bytes are free in {tempfile.gettempdir()}")
    descriptor, path = tempfile.mkstemp(prefix="lightning_hogwild-")
    return MemoryFile(descriptor, size), path


def _reserve(descriptor: int, size: int) -> None:
    """Claims every page now: one that is missing later kills the process with SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
        return
    zeros = bytes(1 << 20)
    while size > 0:
        size -= os.write(descriptor, zeros[:size])


def _free_memory() -> int:
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * (int(fields.get("MemAvailable:", fields["MemFree:"])) + int(fields.get("SwapFree:", 0)))


def _require_room_in_container(needed: int) -> None:
    if needed > (left := memory_left()):
        raise OSError(f"the container's limit leaves {left:,.0f} bytes of memory")
