import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tts_jax.serving.programs import enable_persistent_cache


@pytest.fixture
def finds_program(tmp_path, monkeypatch):
    """Runs a program as a new process would, and returns whether it came from the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before, events = jax.config.values, []

    def listen(event, **details):
        events.append(event)

    def run():
        events.clear()
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
        enable_persistent_cache()
        with warnings.catch_warnings(action="error"):
            assert jax.jit(lambda x: 3 * x)(np.float32(2)).item() == 6
        return any(event.endswith("cache_hits") for event in events)

    jax.monitoring.register_event_listener(listen)
    yield run
    jax.monitoring.unregister_event_listener(listen)
    for name, value in before.items():
        if "_cache_" in name:
            jax.config.update(name, value)
    compilation_cache.reset_cache()


def test_a_damaged_entry_of_jax_s_cache_is_replaced_in_silence(finds_program, tmp_path):
    assert [finds_program(), finds_program()] == [False, True]
    (path,) = tmp_path.glob("tts-jax/programs/*")
    path.write_bytes(path.read_bytes()[:-10])
    assert [finds_program(), finds_program()] == [False, True]


def test_several_processes_keep_no_programs(finds_program, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert [finds_program(), finds_program()] == [False, False]
