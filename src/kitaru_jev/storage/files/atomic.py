"""Read, lock and atomically write text files."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

lazy from filelock import BaseFileLock, FileLock, Timeout

from kitaru_jev.errors import InputError

_LOCK_TIMEOUT_SECONDS = 10
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class DiskFullError(OSError):
    """A full disk, a quota or a size limit stopped a write to `filename`."""


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each non-blank line with its 1-based number. Bytes that are not UTF-8 become surrogates."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if not line.isspace():
                yield number, line


def resolve_symlink(path: Path) -> Path:
    """Return the target of a symlink, which need not exist. Any other `path` is returned unchanged."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextmanager
def translate_disk_full_errors(name: Path | str) -> Iterator[None]:
    """Raise DiskFullError for `name`, because the original OSError names no file, or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS or isinstance(error, DiskFullError):
            raise
        message = f"{error.strerror}. Free some disk space, and run the command again"
        raise DiskFullError(error.errno, message, str(name)) from None


@contextmanager
def lock_file(path: Path, timeout: float = _LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
    """Lock `path` or its symlink target within `timeout` seconds. The lock is released however the process exits."""
    target = _resolve_writable_path(path)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        with translate_disk_full_errors(path):
            deadline = time.monotonic() + timeout
            while not _acquire_lock(lock, max(deadline - time.monotonic(), 0)):
                lock.release()
    except Timeout:
        raise InputError(f"Another run is writing {path}. Wait for it, or choose another file.") from None
    try:
        yield
    finally:
        # After the release, the file could be the next writer's. Windows refuses this, and unlinks it on release.
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def replace_atomically(path: Path, mode_source: Path | None = None) -> Iterator[TextIO]:
    """Write `path` completely or not at all. It keeps its permissions or, if new, takes those of `mode_source`."""
    target = _resolve_writable_path(path)
    temporary_path = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with (
            translate_disk_full_errors(path),
            temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            if source := next((item for item in (target, mode_source) if item and item.exists()), None):
                temporary_path.chmod(source.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def append_atomically(path: Path, text: str) -> None:
    """Append all of `text` to the existing file `path`, or none of it."""
    size = path.stat().st_size
    try:
        with (
            translate_disk_full_errors(path),
            path.open("a", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            file.write(text)
    except DiskFullError:
        os.truncate(path, size)
        raise


def _resolve_writable_path(path: Path) -> Path:
    target = resolve_symlink(path)
    if not target.parent.is_dir() or target.is_symlink() or (path.exists() and not path.is_file()):
        raise InputError(f"Cannot write {path}: name a regular file in a directory that exists.")
    return target


def _acquire_lock(lock: BaseFileLock, timeout: float) -> bool:
    """Return False if the previous holder unlinked the lock file meanwhile: such a lock excludes no other writer."""
    descriptor = os.open(lock.lock_file, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        lock.acquire(timeout=timeout)
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(descriptor), Path(lock.lock_file).stat())
        return False
    finally:
        os.close(descriptor)
