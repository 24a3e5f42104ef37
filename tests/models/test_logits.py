"""The public forward pass, against transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import tts_jax
from tests.support import reference, tiny
from tts_jax.loading import meshes
from tts_jax.options import MeshShape

# Longer than a page of the cache, which the pass must not need.
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 40))


@pytest.mark.parametrize(
    ("family", "tied"),
    [
        ("llama", True),
        *(pytest.param(x, False, marks=pytest.mark.full) for x in ("qwen3_moe", "qwen3_5_moe_text")),
    ],
)
def test_values_and_gradients_are_those_of_transformers(family, tied):
    built = tiny.model(family, tie_word_embeddings=tied)
    model, tensors = reference.in_memory(built)

    def loss(tensors):
        logits = model.logits(tensors, TOKENS)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(tensors)
    theirs = built.requires_grad_()(torch.tensor(TOKENS), labels=torch.tensor(TOKENS))
    theirs.loss.backward()
    np.testing.assert_allclose(logits, theirs.logits.detach(), atol=2e-4)
    expected = model.arrange({name: x.grad.numpy() for name, x in built.named_parameters()})
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert np.abs(expected[name]).max() > 0
        np.testing.assert_allclose(gradient, expected[name], atol=1e-3 * np.abs(expected[name]).max())


@pytest.mark.full
def test_gradients_follow_sharded_tensors():
    model, tensors = reference.in_memory(tiny.model())
    mesh = meshes.build(MeshShape(data=2, tensor=2), model.config)
    sharded = jax.device_put(tensors, tts_jax.shardings(mesh, tensors, model.config))
    gradient = jax.jit(jax.grad(lambda each: jax.nn.log_softmax(model.logits(each, TOKENS))[..., 0].mean()))
    for ours, expected in zip(*map(jax.tree.leaves, (gradient(sharded), gradient(tensors))), strict=True):
        assert len(ours.sharding.device_set) == 4
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())


def test_an_unknown_id_spoils_its_row_from_there_on():
    model, tensors = reference.in_memory(tiny.model(), jnp.bfloat16)
    logits = np.array(model.logits(tensors, [[1, 2, 3], [1, -100, 3], [1, 2, 256]]))
    assert logits.dtype == np.float32
    assert np.isnan(logits).any(-1).tolist() == [[0, 0, 0], [0, 1, 1], [0, 0, 1]]
    np.testing.assert_array_equal(logits[2, :2], logits[0, :2])


@pytest.mark.parametrize("tokens", [[1, 2], [[1.0]], np.zeros((1, 0), int)])
def test_tokens_must_be_rows_of_ids(tokens):
    model, tensors = reference.in_memory(tiny.model())
    with pytest.raises(tts_jax.InputError, match="integers of shape"):
        model.logits(tensors, tokens)
