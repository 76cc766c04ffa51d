"""The `file` back end: a file for each object, in a private folder that any number of processes share.

A file's modification time is its last use, so readers need neither the index nor a lock.
"""

import errno
import logging
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate

from baton.core.kv_cache.tier_calls import Fault
from baton.storage.backend import Bytes, StoreError
from baton.storage.file_index import FileIndex, Row, open_index
from baton.storage.options import FileOptions
from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

FOLDER = "baton-pages"
LEFTOVER_AGE_S = 60  # a temporary file that is older has lost its writer

_OBJECT_NAME = re.compile(r"[0-9a-f]{64}\.kv")
_TEMPORARY_NAME = re.compile(r"[0-9a-f]{32}\.tmp")
_DISK_BLOCK_BYTES = 4096
_MAX_DEFAULT_FREE_BYTES = 10 << 30
_STEPS_PER_LOCK = 256
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FileBackend:
    """Objects as files, of which the least recently used make room. Each call opens the folder anew."""

    def __init__(self, options: FileOptions) -> None:
        self._path = options.folder / FOLDER
        self._next_sweep = 0.0
        try:
            options.folder.mkdir(0o700, parents=True, exist_ok=True)
            if options.folder.stat().st_uid not in (0, os.geteuid()):
                raise PermissionError(errno.EPERM, "it belongs to another user")
            disk = os.statvfs(options.folder)
            with ExitStack() as stack:
                _open_folder(stack, str(self._path))
                if not os.access(self._path, os.W_OK):
                    raise PermissionError(errno.EACCES, "it is not writable")
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise StartupError(
                    f"Cannot keep pages in {self._path}: {error.strerror}. "
                    "Name a folder of your own in SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR."
                ) from None
            disk = os.statvfs(next(folder for folder in self._path.parents if folder.exists()))
        disk_bytes = disk.f_blocks * disk.f_frsize
        self._max_bytes = disk_bytes // 10 if options.max_bytes is None else options.max_bytes or disk_bytes
        default_free_bytes = min(disk_bytes // 20, _MAX_DEFAULT_FREE_BYTES)
        self._min_free_bytes = default_free_bytes if options.min_free_bytes is None else options.min_free_bytes
        logger.info("The store keeps up to %.3g GB of pages in %s", self._max_bytes / 1e9, self._path)

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        with self._opened() as (_, folder):
            return [_touch(folder, _name(key)) for key in keys]

    def read(self, buffers: Mapping[bytes, Bytes]) -> dict[bytes, Bytes]:
        with self._opened() as (_, folder):
            found = {key: _read(folder, _name(key), buffer) for key, buffer in buffers.items()}
        return {key: stored for key, stored in found.items() if stored is not None}

    def write(self, objects: Mapping[bytes, Bytes]) -> None:
        totals = accumulate(_on_disk(len(stored)) for stored in objects.values())
        if fitting := {
            key: objects[key] for key, total in zip(objects, totals, strict=True) if total <= self._max_bytes
        }:
            self._add(fitting)
        if len(fitting) < len(objects):
            raise StoreError(Fault.FULL, f"one write takes more than max_size, which is {self._max_bytes} bytes")

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._opened() as (_, folder):
            for key in keys:
                _unlink(folder, _name(key))

    def clear(self) -> None:
        with self._opened() as (stack, folder):
            for key, _, _ in _rows(folder):
                _unlink(folder, _name(key))
            index = stack.enter_context(open_index(self._path / "index.sqlite"))
            with index.locked():
                index.fill_if_new(())
                index.refill(_rows(folder))

    def close(self) -> None:
        """It holds nothing between calls."""

    @contextmanager
    def _opened(self) -> Iterator[tuple[ExitStack, int]]:
        try:
            with ExitStack() as stack:
                yield stack, _open_folder(stack, str(self._path))
        except OSError as error:
            fault = Fault.FULL if error.errno in _NO_ROOM else Fault.UNREACHABLE
            raise StoreError(fault, f"{self._path}: {error.strerror}") from error

    def _add(self, objects: Mapping[bytes, Bytes]) -> None:
        with self._opened() as (stack, folder):
            temporary = _open_folder(stack, "tmp", folder)
            self._sweep(temporary)
            index, now = stack.enter_context(open_index(self._path / "index.sqlite")), time.time_ns()
            rows = [(key, _on_disk(len(objects[key])), now + n) for n, key in enumerate(objects)]
            # Files are listed before they exist, so that no crash leaves one that the bound does not count.
            while not self._reserve(index, folder, rows):
                pass
            unnamed = {key: f"{secrets.token_hex(16)}.tmp" for key in objects}
            try:
                for key, _, used in rows:
                    _write(temporary, unnamed[key], objects[key], used)
                with index.locked():
                    for key in index.listed(list(objects)):  # all, unless they have been evicted meanwhile
                        os.rename(unnamed[key], _name(key), src_dir_fd=temporary, dst_dir_fd=folder)
                        del unnamed[key]
            finally:
                for name in unnamed.values():
                    _unlink(temporary, name)

    def _reserve(self, index: FileIndex, folder: int, rows: list[Row]) -> bool:
        """Evicts until the rows fit, and lists them. It returns False to give other processes a turn at the lock."""
        size_bytes = sum(size for _, size, _ in rows)
        with index.locked():
            index.fill_if_new(_rows(folder))
            disk, total_bytes = os.statvfs(folder), index.total_bytes()
            over_bound = total_bytes + size_bytes - self._max_bytes
            over_disk = self._min_free_bytes + size_bytes - disk.f_bavail * disk.f_frsize
            if over_disk > total_bytes:
                raise StoreError(Fault.FULL, f"the disk of {self._path} has less room than min_free_space")
            for _ in range(_STEPS_PER_LOCK):
                if max(over_bound, over_disk) <= 0:
                    index.add(rows)
                    return True
                if (oldest := index.oldest()) is None:
                    break
                key, size, listed_use = oldest
                if (last_use := _last_use(folder, _name(key))) is not None and last_use > listed_use:
                    index.add([(key, size, last_use)])
                else:
                    _unlink(folder, _name(key))
                    index.drop(key)
                    over_bound, over_disk = over_bound - size, over_disk - size * (last_use is not None)
            else:
                return False
        raise StoreError(Fault.FULL, f"{self._path} has no room, and nothing left to evict")

    def _sweep(self, temporary: int) -> None:
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + LEFTOVER_AGE_S
            for name in filter(_TEMPORARY_NAME.fullmatch, os.listdir(temporary)):
                if (_last_use(temporary, name) or 0) < time.time_ns() - LEFTOVER_AGE_S * 10**9:
                    _unlink(temporary, name)


def _name(key: bytes) -> str:
    return f"{key.hex()}.kv"


def _on_disk(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _DISK_BLOCK_BYTES


def _open_folder(stack: ExitStack, name: str, parent: int | None = None) -> int:
    """Opens a private folder, which it makes if need be. Whoever else could write there could plant wrong pages."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        folder = os.open(name, flags, dir_fd=parent)
    except FileNotFoundError:
        with suppress(FileExistsError):
            os.makedirs(name, 0o700) if parent is None else os.mkdir(name, 0o700, dir_fd=parent)  # noqa: PTH103
        folder = os.open(name, flags, dir_fd=parent)
    except NotADirectoryError:
        raise NotADirectoryError(errno.ENOTDIR, "a link or a file stands in place of a folder") from None
    stack.callback(os.close, folder)
    status = os.fstat(folder)
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "it belongs to another user")
    if status.st_mode & 0o077:
        os.fchmod(folder, 0o700)
    return folder


def _rows(folder: int) -> Iterator[Row]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if _OBJECT_NAME.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield bytes.fromhex(entry.name[:64]), _on_disk(status.st_size), status.st_mtime_ns


def _touch(folder: int, name: str) -> bool:
    try:
        os.utime(name, ns=(time.time_ns(),) * 2, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return False
    except PermissionError:  # another user's, which a read then removes
        pass
    return True


def _last_use(folder: int, name: str) -> int | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False).st_mtime_ns
    except FileNotFoundError:
        return None


def _read(folder: int, name: str, buffer: Bytes) -> Bytes | None:
    """A file's first bytes. A link, a pipe or another user's file reads as empty, and so as damaged."""
    try:
        file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EACCES, errno.ENXIO):
            return buffer[:0]
        raise
    try:
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            return buffer[:0]
        stored, done = buffer[: status.st_size], 0
        while done < len(stored) and (count := os.readv(file, [stored.data[done:]])):
            done += count
        os.utime(file, ns=(time.time_ns(),) * 2)
        return stored[:done]
    finally:
        os.close(file)


def _write(folder: int, name: str, stored: Bytes, used_ns: int) -> None:
    file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        left = stored.data
        while left:
            left = left[os.write(file, left) :]
        os.utime(file, ns=(used_ns, used_ns))
    finally:
        os.close(file)


def _unlink(folder: int, name: str) -> None:
    with suppress(FileNotFoundError, IsADirectoryError):
        os.unlink(name, dir_fd=folder)
