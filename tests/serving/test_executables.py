import jax
import numpy as np
import pytest

from tts_jax.options import EngineOptions
from tts_jax.serving import executables
from tts_jax.serving.executables import Executables
from tts_jax.serving.programs import Call, Programs
from tts_jax.system.progress import silent


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """Runs a program as a new process would, and returns whether it had to be traced."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)

    def run(size=3, factor=2, **options):
        traced, values = [], np.arange(size, dtype=np.float32)

        def scale(values, *, factor):
            traced.append(True)
            return {"scaled": values * factor}

        programs = Programs(silent, stored=Executables(EngineOptions(**options)))
        result = programs.run(Call(jax.jit(scale, static_argnames="factor"), (values,), {"factor": factor}))
        np.testing.assert_array_equal(result["scaled"], values * factor)
        return bool(traced)

    yield run
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.mark.parametrize("change", [{"size": 4}, {"factor": 3}, {"learning_rate": 0.5}])
def test_a_program_is_traced_once_for_its_shapes_and_options(change, traces):
    assert [traces(), traces(), traces(**change), traces(**change), traces()] == [1, 0, 1, 0, 0]


def test_jax_s_settings_are_part_of_the_key(traces):
    traces()
    with jax.default_matmul_precision("highest"):
        assert traces()


@pytest.mark.parametrize("fault", ["cut", "flipped", "stale"])
def test_a_damaged_or_stale_program_is_replaced(fault, traces, tmp_path, monkeypatch):
    traces()
    (path,) = tmp_path.glob("tts-jax/executables/*")
    stored = bytearray(path.read_bytes())
    stored[len(stored) // 2] ^= fault == "flipped"
    path.write_bytes(stored[:-100] if fault == "cut" else stored)
    if fault == "stale":
        monkeypatch.setattr(executables, "source_digest", lambda: "newer")
    assert [traces(), traces()] == [True, False]
    assert [*path.parent.iterdir()] == [path]


def test_nothing_is_kept_beside_a_cache_of_jax_s(traces, tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "jax"))
    assert [traces(), traces()] == [True, True]


def test_a_folder_that_cannot_be_written_stops_nothing(traces, tmp_path):
    (tmp_path / "tts-jax").write_text("a file, where a folder should be")
    assert [traces(), traces()] == [True, True]
