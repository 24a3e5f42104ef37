import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest
import torch

import tts_jax.loading.hub  # noqa: F401 (It mends a setting that transformers downloads with too.)
from tests.support import qwen, tiny
from tts_jax.loading import defaults, hardware
from tts_jax.planning.costs import Estimates
from tts_jax.planning.plan import Cost

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
jax.config.update("jax_num_cpu_devices", 8)
# Tiny models spend their time in LLVM. XLA's own passes still run.
jax.config.update("jax_disable_most_optimizations", True)
# Tracing makes many objects, and each collection would search all that the libraries have made.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every combination, not a pairwise selection")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        for item in items:
            if item.get_closest_marker("full"):
                item.add_marker(pytest.mark.skip(reason="needs --full"))


@pytest.fixture(scope="session", autouse=True)
def _private_compilation_cache(tmp_path_factory):
    """Many tests compile the same programs, so each worker keeps all but the quickest."""
    folder = tmp_path_factory.mktemp("programs")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder)


@pytest.fixture(scope="session", autouse=True)
def _one_device():
    """With the same default shapes on every CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(defaults, "cpu_free_rows", lambda int8: 8 if int8 else 16)
        patch.setattr(hardware, "device_count", lambda: 1)
        yield


@pytest.fixture
def eight_devices(monkeypatch):
    monkeypatch.setattr(hardware, "device_count", jax.device_count)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A Qwen3.5 mixture of experts as published, with its vision tower and its MTP head."""
    return qwen.Published(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(autouse=True)
def _fixed_costs(request, monkeypatch):
    """Drafting never pays for tiny models. Here it is free, and an update costs a round."""
    if not request.node.get_closest_marker("estimates"):
        monkeypatch.setattr(Estimates, "round", lambda self, work: Cost(1e-3))
        monkeypatch.setattr(Estimates, "update", lambda self, work: 1e-3)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    """A noisy copy of the target, so that drafts are accepted in part."""
    return tiny.save(tiny.model(noise=0.15), tmp_path_factory.mktemp("drafter"))


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA is asked for a program."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def _release_programs():
    """Each CPU kernel is mapped into memory apart, and Linux allows a process 65,530 mappings."""
    jax.clear_caches()
    gc.collect()


@pytest.fixture(scope="module", autouse=True)
def _release_after_a_module():
    yield
    _release_programs()


@pytest.fixture(autouse=True)
def _release_before_mappings_run_out():
    yield
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 30_000:
        _release_programs()
