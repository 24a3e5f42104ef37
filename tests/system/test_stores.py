import os

import pytest

from tts_jax.system import stores
from tts_jax.system.stores import CheckedStore, Store


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize(("limit", "value"), [("_MOST_BYTES", 35), ("_MOST_FILES", 3)])
def test_what_was_used_longest_ago_makes_room(limit, value, monkeypatch):
    monkeypatch.setattr(stores, limit, value)
    store = Store("things")
    for second, key in enumerate(["used", ".left.1.partial", "unused"]):
        store.put(key, bytes(10))
        os.utime(store.folder / key, (second, second))
    store.get("used")
    for key in ("new", "newer"):
        store.put(key, bytes(10))
    assert {path.name for path in store.folder.iterdir()} == {"used", "new", "newer"}


def test_an_entry_that_is_cut_anywhere_or_of_another_version_is_a_miss():
    store = CheckedStore("things", version=1)
    store.put("key", b"value")
    assert (store.get("key"), CheckedStore("things", version=2).get("key")) == (b"value", None)
    whole = (store.folder / "key").read_bytes()
    for size in range(len(whole)):
        (store.folder / "key").write_bytes(whole[:size])
        assert store.get("key") is None
