import hashlib
import os
import shutil

import pytest

from tts_jax import CheckpointError
from tts_jax.loading import identity
from tts_jax.loading.checkpoint import Checkpoint


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "chat_template.jinja"])
def test_a_copy_keeps_its_identity_until_a_byte_changes(file, target, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SECONDS_TO_SETTLE", -1)
    earlier, copy = Checkpoint(str(target)).identity, shutil.copytree(target, tmp_path / "copy")
    (copy / "README.md").write_text("This is never read.")
    assert Checkpoint.reopen(str(copy), earlier).identity == earlier
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert Checkpoint(str(copy)).identity == earlier

    before = (path := copy / file).stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(path.read_bytes()[:-1] + b"\t")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CheckpointError, match="have changed since the run began"):
        Checkpoint.reopen(str(copy), earlier)
