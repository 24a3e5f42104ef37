"""The folders of the user's cache, which hold only what can be made again."""

import contextlib
import hashlib
import os
from pathlib import Path

from tts_jax.system.storage import cache_folder, replacing

_MOST_BYTES, _MOST_FILES = 2**31, 2000
_DIGEST_BYTES = 32


class Store:
    """A folder of bounded size, from which the entries that were used longest ago are dropped.

    An entry that cannot be read or written is only a miss.
    """

    def __init__(self, name: str) -> None:
        self.folder = cache_folder() / name

    def get(self, key: str) -> bytes | None:
        path, contents = self.folder / key, None
        with contextlib.suppress(OSError):
            contents = path.read_bytes()
            # Many file systems do not record reads.
            os.utime(path)
        return contents

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / key) as file:
                file.write(value)
            self._trim()

    def _trim(self) -> None:
        files: dict[Path, os.stat_result] = {}
        for path in filter(Path.is_file, self.folder.iterdir()):
            # Another process may be trimming too.
            with contextlib.suppress(FileNotFoundError):
                files[path] = path.stat()
        total = 0
        for count, path in enumerate(sorted(files, key=lambda path: -files[path].st_mtime_ns), 1):
            total += files[path].st_size
            if total > _MOST_BYTES or count > _MOST_FILES:
                path.unlink(missing_ok=True)


class CheckedStore(Store):
    """Each entry starts with a checksum, so one that is damaged or from another `version` is a miss."""

    def __init__(self, name: str, version: object = None) -> None:
        super().__init__(name)
        self._version = repr(version).encode()

    def get(self, key: str) -> bytes | None:
        stored = super().get(key) or b""
        checksum, value = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return value if checksum == self._checksum(value) else None

    def put(self, key: str, value: bytes) -> None:
        super().put(key, self._checksum(value) + value)

    def _checksum(self, value: bytes) -> bytes:
        return hashlib.sha256(self._version + value).digest()
