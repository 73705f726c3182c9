"""A nameless file that all workers of one machine map, and that the kernel frees when the last of them ends."""

import ctypes
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_hogwild.core.memory.limits import memory_left

Gather = Callable[[Any], list[Any]]  # Takes one object from every worker and gives each the list, in rank order.

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10  # The same on Linux and macOS, and missing from the mmap module.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # A file with empty parts may be larger than the memory.
_MADV_COLLAPSE = 25
_PRESENT, _SWAPPED, _OF_FILE = 4, 2, 1  # The three highest bits of an entry in /proc/self/pagemap.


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
        room = mmap.mmap(-1, file.size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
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
        access, flags, file = mmap.PROT_READ | mmap.PROT_WRITE, visibility | _MAP_FIXED | _MAP_NORESERVE, self._file
        if call(self.address, file.size, access, flags, file.descriptor, 0) != self.address:
            reason = os.strerror(ctypes.get_errno())
            raise RuntimeError(f"Hogwild could not map {file.size:,} bytes ({reason}). Free some memory.")

    def written(self, part: range) -> list[range]:
        """The stretches of these bytes that may hold private writes. Where the system doesn't tell, that is all."""
        if not _shows_written_pages():
            return [part]
        first, last = part.start // mmap.PAGESIZE, (part.stop - 1) // mmap.PAGESIZE
        is_written = _written_pages(self.address + first * mmap.PAGESIZE, last + 1 - first)
        edges = (np.flatnonzero(np.diff(is_written, prepend=False, append=False)) + first) * mmap.PAGESIZE
        return [range(*pair) for pair in edges.clip(part.start, part.stop).reshape(-1, 2).tolist()]

    def use_huge_pages(self, size: int) -> None:
        """Asks Linux to move the first bytes to huge pages, where scattered rows are quicker to reach. It may not."""
        if sys.platform == "linux" and size >= _HUGE_PAGE:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(self.address), ctypes.c_size_t(size), _MADV_COLLAPSE)


def _written_pages(address: int, count: int) -> Any:
    entries = np.fromfile("/proc/self/pagemap", np.uint64, count, offset=8 * (address // mmap.PAGESIZE))
    kinds = np.right_shift(entries, np.uint64(61), out=entries).astype(np.uint8)
    return (kinds & _SWAPPED > 0) | (kinds & (_PRESENT | _OF_FILE) == _PRESENT)


@cache
def _shows_written_pages() -> bool:
    """A sandbox may lack the page map, or fill it with zeros."""
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        page[0] = 1
        try:
            return bool(_written_pages(ctypes.addressof(ctypes.c_char.from_buffer(page)), 1).any())
        except OSError:
            return False


def reserve_part(file: MemoryFile, part: range) -> None:
    """Claims the memory of bytes that :func:`share_memory` has left empty."""
    if hasattr(os, "posix_fallocate"):
        _require_room(len(part))
        os.posix_fallocate(file.descriptor, part.start, len(part))


def share_memory(size: int, rank: int, gather: Gather, *, reserved: int | None = None) -> MemoryFile:
    """Gives every worker the same ``size`` zeroed bytes. All workers call it, and all raise if one fails.

    If only the first bytes are ``reserved``, a page of the rest takes memory once it is used.
    """
    size = max(size, mmap.PAGESIZE)
    problems, reserved = [], size if reserved is None else reserved
    for create in (_create_memfd, _create_file):
        try:
            return _hand_out(partial(create, size, reserved), size, reserved, rank, gather)
        except OSError as error:
            problems.append(str(error))
    raise RuntimeError(
        f"Hogwild needs {reserved:,} bytes of shared memory and could not get them "
        f"({'; '.join(dict.fromkeys(problems))}). "
        "Free some memory, or set TMPDIR to a folder with that much room which all workers can reach."
    )


def _hand_out(
    create: Callable[[], tuple[MemoryFile, str]], size: int, reserved: int, rank: int, gather: Gather
) -> MemoryFile:
    """Rank 0 creates the file, and the others open it by its path."""
    file, path, problem = None, "", None
    try:
        if rank == 0:
            file, path = create()
            os.fchmod(file.descriptor, 0o600)
            if reserved:
                _reserve(file.descriptor, reserved)
            os.ftruncate(file.descriptor, size)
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
    _require_room(needed)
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


def _require_room(needed: int) -> None:
    _require_room_in_container(needed)
    if needed > (free := _free_memory()):  # Asking anyway would wake the out-of-memory killer.
        raise OSError(f"{free:,} bytes of memory are free")


def _require_room_in_container(needed: int) -> None:
    if needed > (left := memory_left()):
        raise OSError(f"the container's limit leaves {left:,.0f} bytes of memory")
