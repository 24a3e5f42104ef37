"""Where the package keeps files of its own, and how a file is replaced whole or not at all."""

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("tts-jax")


def digest(subject: object) -> str:
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:24]


@functools.cache
def source_digest() -> str:
    """Stands for the version, which a pull into a clone need not change."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:24]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A link is followed, and the new file has the owner and the permissions of the old."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.touch(0o600 if path.exists() else 0o666)
        with partial.open("wb") as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_access(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.chown(new, *owner)
    with contextlib.suppress(PermissionError):  # Some file systems have no modes.
        shutil.copystat(old, new)
