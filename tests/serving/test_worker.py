import jax
import pytest

import tts_jax
from tests.support import reference, tiny
from tts_jax.loading import defaults
from tts_jax.serving import entry_points, worker
from tts_jax.serving.programs import Programs


@pytest.mark.parametrize("mesh", ["tensor=1", "data=8"])
def test_admission_copies_no_pool(mesh, tmp_path, eight_devices, monkeypatch):
    """On the mesh, each shard has two rows."""
    built, scratch, run = tiny.model(max_position_embeddings=8192, num_hidden_layers=8), [], Programs.run

    def spy(self, call):
        if call.function is entry_points.prefill:
            pool = jax.tree.leaves(call.arguments[1].cache.layers)[0].addressable_data(0).nbytes
            scratch.append(self._compiled[call.signature].memory_analysis().temp_size_in_bytes / pool)
        return run(self, call)

    monkeypatch.setattr(Programs, "run", spy)
    engine = tts_jax.load(tiny.save(built, tmp_path), drafter="none", mesh=mesh, batch_size=16)
    prompts = [letter * (300 if letter == "f" else 3) for letter in "abcdefghijklmnopqr"]
    results = engine.generate(prompts, raw=True, temperature=0, max_tokens=4, ignore_eos=True)
    assert max(scratch) < 1
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(built, list(prompt.encode()), result.token_ids)


@pytest.mark.parametrize(
    ("sparse", "recurrent", "capacity", "tokens", "widths"),
    [
        (False, False, 8192, 20, [256]),
        (False, False, 8192, 600, [2048]),
        (False, False, 8192, 4400, [2048, 2048, 256, 256]),
        (False, False, 1024, 900, [1024]),
        (True, False, 8192, 8000, [4096] * 2),
        (True, True, 8192, 2100, [1024, 1024, 256]),
    ],
)
def test_an_accelerator_reads_only_a_long_prompt_in_wide_passes(sparse, recurrent, capacity, tokens, widths):
    device = defaults.for_device("bfloat16", False, False, sparse=sparse)
    passes = worker._passes(0, tokens, *device.prefill_widths(capacity, recurrent))
    assert [width for _, width in passes] == widths
