"""The head inside a Qwen3.5 checkpoint, and decoding through recurrent layers and experts."""

import copy
import shutil

import jax
import jax.numpy as jnp
import pytest
import safetensors.torch

import tts_jax
from tests.support import reference, tiny
from tests.support.drafting import assert_same_logits, in_part


def decoder_for(hybrid, drafter_folder, dtype=jnp.float32, **options):
    target, tensors = tts_jax.load_model(hybrid.folder, dtype)
    drafter, drafter_tensors = tts_jax.load_drafter(drafter_folder, target, dtype)
    decoder = tts_jax.decoder(target, drafter, **{"rule": in_part, "drafts": 2, "draft_length": 4, **options})
    return decoder, tts_jax.Weights(tensors, drafter_tensors)


def test_its_logits_are_those_of_a_layer_of_transformers(hybrid):
    assert_same_logits(hybrid, *decoder_for(hybrid, hybrid.folder))


@pytest.mark.full
@pytest.mark.parametrize("weights", ["lora", "full"])
def test_it_adapts_and_is_exported_alone(weights, hybrid, tmp_path):
    engine = tts_jax.load(
        hybrid.folder, adapt="on", adapt_weights=weights, drafts=2, draft_length=3, learning_rate=3e-3
    )
    result = engine.generate("hello", raw=True, temperature=0, max_tokens=64, ignore_eos=True)
    reference.assert_greedy(hybrid.built, list(b"hello"), result.token_ids)
    engine.save_adapter(tmp_path / "adapter")
    tts_jax.export(hybrid.folder, tmp_path / "adapter", tmp_path / "head")

    merged, adapted = (
        safetensors.torch.load_file(tmp_path / "head" / "model.safetensors"),
        copy.deepcopy(hybrid),
    )
    adapted.head.load_state_dict({name.removeprefix("mtp."): x for name, x in merged.items()})
    assert not adapted.head.layers[0].self_attn.q_proj.weight.equal(
        hybrid.head.layers[0].self_attn.q_proj.weight
    )
    assert_same_logits(adapted, *decoder_for(hybrid, tmp_path / "head"))


def test_rejected_tokens_leave_no_trace_in_recurrent_state(hybrid):
    target, tensors = tts_jax.load_model(hybrid.folder, jnp.float32)
    small, small_tensors = reference.in_memory(tiny.model())
    # With 40 nodes among 256 tokens, even a random drafter has some accepted.
    decoder = tts_jax.decoder(target, tts_jax.ModelDrafter(small), drafts=20, draft_length=2)
    prompts, weights = [[1, 2, 3], [4]], tts_jax.Weights(tensors, small_tensors)
    result = tts_jax.rollout(
        decoder, weights, jax.random.key(0), *reference.padded(prompts), tts_jax.Sampling(0.0), max_tokens=64
    )
    assert 64 < result.rounds.sum() < 128
    for prompt, answer in zip(prompts, reference.answers(result), strict=True):
        reference.assert_greedy(hybrid.built, prompt, answer)


def test_auto_finds_a_head_only_where_there_is_one(hybrid, target, tmp_path):
    assert tts_jax.load(hybrid.folder).drafter_name == "mtp"
    headless = tiny.save(hybrid.built, tmp_path)
    assert tts_jax.load(headless).drafter_name == "memory"
    for model in (headless, target):
        with pytest.raises(tts_jax.CheckpointError, match="has no MTP head"):
            tts_jax.load(model, drafter="mtp")


def test_the_head_of_another_model_is_refused(hybrid, tmp_path):
    tiny.edit_json(
        shutil.copytree(hybrid.folder, tmp_path / "other") / "config.json",
        text_config={**hybrid.built.config.text_config.to_dict(), "hidden_size": 64},
    )
    with pytest.raises(
        tts_jax.CheckpointError, match=r"the MTP head of .*other cannot draft.*hidden_size 64"
    ):
        tts_jax.load(hybrid.folder, drafter=tmp_path / "other")


@pytest.mark.full
def test_the_whole_step_lowers_for_accelerators(hybrid):
    decoder, weights = decoder_for(
        hybrid, hybrid.folder, jnp.bfloat16, rule="spectr-gbv", learner=tts_jax.Learner()
    )
    state = jax.eval_shape(lambda: decoder.init(weights, jax.random.key(0), [[1]], [1], tts_jax.Sampling()))
    program = jax.export.export(jax.jit(decoder.step), platforms=["tpu", "cuda"])(
        weights, state
    ).mlir_module()
    assert "callback" not in program
