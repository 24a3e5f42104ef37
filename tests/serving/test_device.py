import jax
import pytest

import tts_jax
from tests.support import reference, tiny
from tts_jax.loading import defaults
from tts_jax.serving import row, steps
from tts_jax.serving.programs import Programs


@pytest.mark.parametrize(
    ("mesh", "dtype"),
    [
        ("tensor=1", "bfloat16"),
        pytest.param("tensor=1", "float32", marks=pytest.mark.full),
        ("data=8", "float32"),
    ],
)
def test_no_step_copies_a_pool(mesh, dtype, tmp_path, eight_devices, monkeypatch):
    """On the mesh, each shard has two rows."""
    built, scratch, run = tiny.model(max_position_embeddings=8192, num_hidden_layers=8), [], Programs.run

    def spy(self, call):
        if call.function in (steps.begin, steps.prefill, steps.decode):
            pool = (
                jax.tree.leaves(call.arguments[call.function is not steps.begin].cache.layers)[0]
                .addressable_data(0)
                .nbytes
            )
            scratch.append(self._compiled[call.signature].memory_analysis().temp_size_in_bytes / pool)
        return run(self, call)

    monkeypatch.setattr(Programs, "run", spy)
    engine = tts_jax.load(tiny.save(built, tmp_path), drafter="none", mesh=mesh, dtype=dtype, batch_size=16)
    prompts = [letter * (300 if letter == "f" else 3) for letter in "abcdefghijklmnopqr"]
    results = engine.generate(prompts, raw=True, temperature=0, max_tokens=4, ignore_eos=True)
    assert max(scratch) < 1
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(
            built, list(prompt.encode()), result.token_ids, 1e-3 if dtype == "float32" else 0.125
        )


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
    passes = []
    while (left := tokens - sum(passes)) > 0:
        passes.append(row.width_for(left, *device.prefill_widths(capacity, recurrent)))
    assert passes == widths
