"""Eight virtual devices against one."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tts_jax
from tests.models.test_parity import expected_logits, logits_and_texts
from tests.support import qwen, reference, tiny
from tts_jax.loading import meshes
from tts_jax.loading.files import OnDisk
from tts_jax.models.block import Block
from tts_jax.options import MeshShape

pytestmark = pytest.mark.usefixtures("eight_devices")


def mesh_for(folder, text):
    return meshes.build(MeshShape.model_validate(text), tts_jax.load_model(folder)[0].config)


@pytest.mark.parametrize(
    ("mesh", "scope"),
    [
        ("tensor=2,expert=2,data=2", "request"),
        pytest.param("tensor=4,expert=2", "run", marks=pytest.mark.full),
        pytest.param("expert=8", "run", marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_greedy_text_is_that_of_one_device_while_adapting(mesh, scope, hybrid):
    options = {
        "adapt": "on",
        "adapt_scope": scope,
        "drafts": 2,
        "draft_length": 2,
        "stride": 2,
        "batch_size": 2,
    }
    engine, prompts = tts_jax.load(hybrid.folder, mesh=mesh, **options), ["a", "hello", "help"]
    results = engine.generate(prompts, raw=True, temperature=0, max_tokens=64, ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(hybrid.built, list(prompt.encode()), result.token_ids)
        assert result.stats.updates > 0
    assert not engine.weights.drafter["layers.0.mlp.experts.gate_up_proj"].is_fully_replicated


@pytest.mark.full
def test_a_long_prompt_is_read_right_on_a_mesh(hybrid):
    engine, prompt = tts_jax.load(hybrid.folder, mesh="tensor=4,expert=2"), "".join(map(str, range(250)))
    result = engine.generate(prompt, raw=True, temperature=0, max_tokens=12, ignore_eos=True)
    reference.assert_greedy(hybrid.built, list(prompt.encode()), result.token_ids)


@pytest.mark.full
def test_an_adapter_learned_on_a_mesh_is_that_of_one_device(hybrid, tmp_path):
    def learned(mesh):
        engine = tts_jax.load(hybrid.folder, mesh=mesh, adapt="on", drafts=1, draft_length=2, stride=2)
        engine.generate("hello", temperature=0, max_tokens=8, ignore_eos=True)
        engine.save_adapter(tmp_path / mesh)
        return jax.device_get(engine.replace(adapter=tmp_path / mesh).weights.adapter)

    sharded, alone = learned("tensor=4,expert=2"), learned("tensor=1")
    for name, expected in alone.items():
        np.testing.assert_allclose(sharded[name], expected, atol=2e-5, err_msg=name)


def test_fp8_scales_follow_their_values(tmp_path):
    folder = tiny.save(tiny.model("qwen3_moe"), tmp_path / "fp8")
    built, prompt = qwen.round_to_fp8(folder, tmp_path / "dequantised"), [1, 2, 3]
    loaded = tts_jax.load_model(folder, jnp.float32, mesh=mesh_for(folder, "tensor=4,expert=2"))
    ours, endings = logits_and_texts(*loaded, prompt)
    np.testing.assert_allclose(ours, expected_logits(built, prompt, endings), atol=1e-4)


def test_a_layer_has_two_all_reduces_and_only_logits_are_gathered(hybrid):
    mesh = mesh_for(hybrid.folder, "tensor=4,expert=2")
    model, tensors = tts_jax.load_model(hybrid.folder, jnp.float32, mesh=mesh)

    def step(tensors, cache, tokens):
        module = model.bind(tensors)
        reading = module.read(Block.from_text(tokens, cache), cache)
        return module.logits(reading.hidden), cache.append(reading.entries, jnp.array([2]))

    cache = model.empty_cache(tensors, 1, 64)
    cache = jax.device_put(cache, tts_jax.shardings(mesh, cache))
    program = jax.jit(step).lower(tensors, cache, np.ones((1, 5), np.int32)).compile().as_text()
    found = re.findall(r"= \(?\w+\[([\d,]*)\].* (all-\w+|collective-permute|reduce-scatter)\(", program)
    sizes = collections.Counter((kind, np.prod([int(n) for n in shape.split(",")])) for shape, kind in found)
    assert sizes == {("all-reduce", 5 * 32): 1 + 2 * 2, ("all-gather", 5 * 256): 1}


def test_no_sharded_tensor_is_read_whole(hybrid, monkeypatch):
    mesh, shares, pieces = mesh_for(hybrid.folder, "tensor=4,expert=2"), {}, OnDisk.pieces

    def spy(self, ranges, size):
        share = np.prod([len(each) for each in ranges]) / np.prod(self.shape)
        shares[self.shape] = max(shares.get(self.shape, 0), share)
        return pieces(self, ranges, size)

    monkeypatch.setattr(OnDisk, "pieces", spy)
    tts_jax.load_model(hybrid.folder, mesh=mesh)
    experts, table, outputs, projections = (1, 8, 48, 32), (256, 32), (1, 32, 64), (1, 192, 32)
    assert (shares[experts], shares[table], shares[outputs]) == (1 / 8, 1 / 4, 1 / 4)
    assert shares[projections] == 1 / 2, "there are two key heads"


def test_int8_on_a_mesh_is_that_of_one_device(hybrid):
    meshes = (mesh_for(hybrid.folder, "tensor=4,expert=2"), None)
    sharded, alone = (tts_jax.load_model(hybrid.folder, mesh=mesh, int8=True)[1] for mesh in meshes)
    assert not sharded["model.layers.1.self_attn.o_proj.weight"].values.is_fully_replicated
    np.testing.assert_equal(jax.device_get(sharded), jax.device_get(alone))


def test_each_shard_of_a_batch_has_its_own_pool_and_exchanges_nothing(target):
    model, tensors = tts_jax.load_model(target, jnp.float32, mesh=(mesh := mesh_for(target, "data=8")))
    cache = model.empty_cache(tensors, 16, 64)
    assert cache.layers[0].keys.shape[:3] == (8, 2, 4)
    assert len(model.empty_cache(tensors, 3, 64).layers[0].keys) == 1

    def step(tensors, cache, tokens):
        reading = model.bind(tensors).read(Block.from_text(tokens, cache), cache)
        return cache.append(reading.entries, jnp.full(16, 2)).layers

    cache = jax.device_put(cache, tts_jax.shardings(mesh, cache))
    program = jax.jit(step).lower(tensors, cache, np.ones((16, 5), np.int32)).compile().as_text()
    assert not re.findall(r" (all-\w+|collective-permute|reduce-scatter)\(", program)


def test_with_no_mesh_given_the_model_is_split_as_far_as_it_goes(hybrid, target):
    # Its experts are too narrow to be cut.
    assert str(tts_jax.load(hybrid.folder).budget.shape) == "expert=8"
    assert str(tts_jax.load(target).budget.shape) == "tensor=4,data=2"


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ("tensor=2", "needs 2 devices, but there are 8; --mesh tensor=4,data=2 works"),
        ("tensor=8", "the model's 4 attention heads; --mesh tensor=4,data=2 works"),
        ("tensor=4,expert=2", "the model's 0 experts"),
        ("model=8", "not like tensor=4"),
        ("tensor=2,tensor=4", "each axis once"),
        ("tensor=0", "mesh.tensor cannot be '0'"),
    ],
)
def test_a_mesh_that_does_not_suit_is_refused(mesh, cause, target):
    with pytest.raises(tts_jax.InputError, match=cause):
        tts_jax.load(target, mesh=mesh)
