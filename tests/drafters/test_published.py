"""DFlash, EAGLE-3 and PARD against their authors' code."""

import dataclasses
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch

import tts_jax
from tests.support import authors, reference, tiny
from tests.support.drafting import PROMPTS, assert_same_logits, in_part
from tts_jax.drafters.kinds import recognise
from tts_jax.planning.costs import Estimates
from tts_jax.planning.plan import Cost

TARGET, TARGET_TENSORS = reference.in_memory(authors.TARGET)
RARE = {
    "dflash-speculators-shifted",
    "dspark-deepspec",
    "eagle3-speculators-llama",
    "eagle3-speculators",
    "pard",
}


def cases(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in authors.DRAFTERS]


def decoder_for(theirs, folder, **options):
    drafter, tensors = tts_jax.load_drafter(folder, TARGET, jnp.float32, window=theirs.window)
    decoder = tts_jax.decoder(TARGET, drafter, **{"rule": in_part, "drafts": 2, "draft_length": 4, **options})
    return decoder, tts_jax.Weights(TARGET_TENSORS, tensors)


@pytest.mark.parametrize("name", cases(*authors.DRAFTERS.keys() - RARE))
def test_draft_logits_are_those_of_the_authors(name, tmp_path):
    theirs = authors.DRAFTERS[name]()
    assert_same_logits(theirs, *decoder_for(theirs, theirs.save(tmp_path)))


@pytest.fixture(scope="module")
def deep_target(tmp_path_factory):
    return tiny.save(authors.TARGET, tmp_path_factory.mktemp("deep"))


@pytest.mark.parametrize("weights", ["lora", "full"])
@pytest.mark.parametrize("name", cases("eagle3-speculators"))
@pytest.mark.full
def test_it_learns_in_a_batch_and_exports_what_it_learned(name, weights, deep_target, tmp_path):
    theirs = authors.DRAFTERS[name]()
    (folder := tmp_path / "drafter").mkdir()
    options = {
        "adapt": "on",
        "adapt_weights": weights,
        "learning_rate": 3e-3,
        "drafter_window": theirs.window,
    }
    engine = tts_jax.load(
        deep_target, drafter=theirs.save(folder), drafts=2, draft_length=3, batch_size=2, stride=2, **options
    )
    results = engine.generate(["ab", "hello"], raw=True, temperature=0, max_tokens=30, ignore_eos=True)
    for prompt, result in zip([b"ab", b"hello"], results, strict=True):
        reference.assert_greedy(authors.TARGET, list(prompt), result.token_ids)
    np.testing.assert_equal(jax.device_get(engine.weights.target), jax.device_get(TARGET_TENSORS))

    engine.save_adapter(tmp_path / "adapter")
    tts_jax.export(folder, tmp_path / "adapter", tmp_path / "merged")
    merged = safetensors.numpy.load_file(tmp_path / "merged" / "model.safetensors")
    changed = {key for key, x in theirs.tensors().items() if not np.array_equal(merged[key], x)}
    assert any(key.endswith("q_proj.weight") for key in changed)
    assert not any(key.startswith(("fc.", "embed_tokens", "d2t")) for key in changed)
    assert any(key.endswith("k_proj.weight") for key in changed) == (weights == "full")

    theirs.load(tmp_path / "merged")
    served = engine.replace(adapt="off", adapter=tmp_path / "adapter", draft_length=4)
    assert_same_logits(theirs, dataclasses.replace(served.decoder, rule=in_part), served.weights)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("dflash2", "spectr-gbv"),
        pytest.param("eagle3-original", "balanced", marks=pytest.mark.full),
        pytest.param("pard", "coupled", marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_sampled_text_has_the_targets_law(name, rule, tmp_path):
    theirs, settings = authors.DRAFTERS[name](), {"temperature": 3.0, "top_k": 100}
    decoder, weights = decoder_for(theirs, theirs.save(tmp_path), rule=rule, draft_length=2, stride=1)
    prompts = reference.padded([PROMPTS[1]] * 6000)
    texts = tts_jax.rollout(
        decoder, weights, jax.random.key(0), *prompts, tts_jax.Sampling(**settings), max_tokens=2
    )
    assert (texts.rounds == 1).mean() > 0.02

    def next_probs(output):
        return reference.processed(
            reference.logits(authors.TARGET, PROMPTS[1] + output)[-1], [0], [], settings
        )

    law = reference.enumerated_law(next_probs, 256, 2)
    assert min(reference.fit(texts.tokens[:, [i]], law.sum(1 - i)) for i in (0, 1)) > 1e-3


@pytest.mark.parametrize("name", ["dflash", "eagle3-original", "pard"])
def test_nothing_before_a_window_is_read(name, tmp_path):
    theirs = authors.DRAFTERS[name]()
    theirs.window = 9
    decoder, weights = decoder_for(theirs, theirs.save(tmp_path))
    state = decoder.init(weights, jax.random.key(0), [list(range(44))], [44], tts_jax.Sampling(), capacity=64)
    cache = state.drafter.cache
    first_page_spoiled = jax.tree.map(lambda pool: pool.at[:, :, 0].set(jnp.nan), cache.layers)
    spoiled = state.drafter._replace(cache=cache._replace(layers=first_page_spoiled))

    proposal = decoder.draft(weights, state)[1]
    np.testing.assert_array_equal(
        decoder.draft(weights, state._replace(drafter=spoiled))[1].logits, proposal.logits
    )
    records = jax.tree.map(lambda x: x[:, None], proposal.record)
    assert not np.isnan(jax.jit(decoder.drafter.replay)(weights, spoiled, records)).any()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dflash", {"hidden_size": 64}, "cannot draft for .*hidden_size 64, not 32"),
        ("dflash", {"num_target_layers": 36}, "num_hidden_layers 36, not 6"),
        ("dflash", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 9]}}, "of a target with 6"),
        ("dflash", {"dflash_config": {"attention_sink_bias": True}}, "attention_sink_bias"),
        (
            "dflash",
            {"dflash_config": {"use_swa": True, "attention_value_scale": 0.6}},
            "use_swa, attention_value",
        ),
        ("dflash", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("dflash", {"causal_head": True}, "causal_head"),
        ("dspark", {"attention_mode": "mla"}, "'mla'"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "'domino'"),
        ("eagle3-specforge", {"vocab_size": 300}, "vocab_size 300, not 256"),
        ("eagle3-specforge", {"architectures": ["PEagleDraftModel"]}, "P-EAGLE"),
        ("eagle3-specforge", {"num_hidden_layers": 2}, "2 layers"),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [1, 2, 3, 4, 5]}, "5 taps"),
        ("pard2", {"pard2_target_dim": 128}, "hidden_size 64, not 32"),
    ],
)
def test_other_targets_and_variants_are_refused_by_name(name, changes, cause, deep_target, tmp_path):
    tiny.edit_json(authors.DRAFTERS[name]().save(tmp_path) / "config.json", **changes)
    with pytest.raises(tts_jax.CheckpointError, match=cause):
        tts_jax.load(deep_target, drafter=tmp_path)


def test_the_keys_that_vllm_reads_are_obeyed_or_refused(tmp_path):
    config = (theirs := authors.DRAFTERS["dflash"]()).config

    def layers(top=(), **nested):
        own = recognise(config | dict(top) | {"dflash_config": config["dflash_config"] | nested}).own
        return own.causal, own.windows

    assert layers() == ((True, False), (6, None))
    assert layers(causal=True, swa_window_size=9) == ((True, True), (9, None))
    assert layers(causal=False)[0] == layers({"is_causal": False}, causal=True)[0] == (False, False)
    torch.save(torch.zeros(32), theirs.save(tmp_path) / "mask_embedding.pt")
    with pytest.raises(tts_jax.CheckpointError, match="mask_embedding"):
        tts_jax.load_drafter(tmp_path, TARGET)


def test_misuse_is_refused(deep_target, tmp_path):
    folder = authors.DRAFTERS["dflash"]().save(tmp_path)
    for options, cause in [
        ({"draft_length": 5}, "at most 4 tokens"),
        ({"verify": "gbv"}, "token by token"),
        ({"drafter_taps": [1]}, "reads 2 features"),
        ({"model": folder}, "is a drafter"),
    ]:
        with pytest.raises(tts_jax.Error, match=cause):
            tts_jax.load(**{"model": deep_target, "drafter": folder, **options})

    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["layers.0.self_attn.qkv_proj.weight"] = tensors.pop("layers.0.self_attn.q_proj.weight")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(tts_jax.CheckpointError, match="qkv_proj"):
        tts_jax.load(deep_target, drafter=folder)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code_and_needs_the_extra(deep_target, tmp_path, monkeypatch):
    folder = authors.DRAFTERS["eagle3-original"]().save(tmp_path)
    torch.save({"fc.weight": Trap(tmp_path / "sprung")}, folder / "pytorch_model.bin")
    with pytest.raises(tts_jax.CheckpointError, match="more than tensors"):
        tts_jax.load(deep_target, drafter=folder)
    assert not (tmp_path / "sprung").exists()

    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(tts_jax.CheckpointError, match=r"tts-jax\[torch\]"):
        tts_jax.load(deep_target, drafter=folder)


def test_the_published_sizes_come_out():
    config = {
        **authors.DRAFTERS["dflash"]().config,
        "layer_types": None,
        "num_target_layers": 36,
        "head_dim": 128,
    }
    sizes = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 5, "vocab_size": 151_936}
    model = recognise({**config, **sizes, "num_attention_heads": 32, "num_key_value_heads": 8})
    assert (model.parameter_count, model.own.taps) == (1_048_626_432, (2, 10, 18, 26, 34))


@pytest.mark.parametrize("name", cases("dflash2"))
@pytest.mark.full
def test_default_settings_in_bfloat16_rest_a_useless_drafter(name, deep_target, tmp_path, monkeypatch):
    monkeypatch.setattr(Estimates, "round", lambda self, work: Cost(1.5 if work.shape else 1.0))
    engine = tts_jax.load(deep_target, drafter=authors.DRAFTERS[name]().save(tmp_path), dtype="bfloat16")
    result = engine.generate("ab", raw=True, temperature=0, max_tokens=60, ignore_eos=True)
    reference.assert_greedy(authors.TARGET, list(b"ab"), result.token_ids, tolerance=0.5)
    assert 40 < result.stats.plain_rounds < result.stats.rounds
