"""A digest of files that outlasts a copy or a move, and changes with any of their bytes."""

import hashlib
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tts_jax.system.storage import digest
from tts_jax.system.stores import CheckedStore

# A file system's clock is coarse, so a file that is this new could change again and keep its times.
_SECONDS_TO_SETTLE = 2


def of_files(paths: Iterable[Path]) -> str:
    paths = sorted(paths)
    with ThreadPoolExecutor() as threads:
        return digest([*zip((path.name for path in paths), threads.map(_of_file, paths), strict=True)])


def _of_file(path: Path) -> str:
    """Weights take seconds to read, so their digest is remembered until anything writes to them."""
    status, known = path.stat(), CheckedStore("digests")
    key = digest((path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if noted := known.get(key):
        return noted.decode()
    settled = time.time() - status.st_ctime > _SECONDS_TO_SETTLE
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        known.put(key, found.encode())
    return found
