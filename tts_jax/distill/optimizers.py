"""The optimisers of distillation. Each takes its learning rate, so that a step can set it."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from tts_jax.models.network import Tensors, is_matrix
from tts_jax.ops import contract

# The cost of orthogonalising grows with the cube of a matrix's shorter side.
_WIDEST = 1024
# About the size of Adam's steps, so that one learning rate serves both.
_STEP_SIZE = 0.3


def adam(learning_rate: float) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate, b2=0.95))


def muon(learning_rate: float) -> optax.GradientTransformation:
    """Muon for narrow matrices, and Adam for the rest."""

    def kinds(tensors: Tensors) -> dict[str, str]:
        return {
            name: "muon" if is_matrix(name, x.shape) and min(x.shape[-2:]) <= _WIDEST else "adam"
            for name, x in tensors.items()
        }

    orthogonalise = optax.stateless_with_tree_map(lambda change, _: orthogonalised(jnp.asarray(change)))
    directions: dict[Hashable, optax.GradientTransformation] = {
        "muon": optax.chain(optax.trace(0.9, nesterov=True), orthogonalise),
        "adam": optax.scale_by_adam(b2=0.95),
    }
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.partition(directions, kinds),
        optax.scale_by_learning_rate(learning_rate),
    )


def orthogonalised(matrix: Float[Array, "... M N"]) -> Float[Array, "... M N"]:
    """With equal singular values, but for the faintest. Optax's Newton-Schulz has five times the products."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalised(matrix.mT).mT
    tiny = jnp.finfo(matrix.dtype).tiny
    squares, vectors = jnp.linalg.eigh(contract("...mk,...nk->...mn", matrix, matrix))
    scales = jax.lax.rsqrt(jnp.maximum(squares, 0) + 1e-5 * squares[..., -1:] + tiny)
    even = (vectors * scales[..., None, :]) @ vectors.mT @ matrix
    return _STEP_SIZE * even * jax.lax.rsqrt(jnp.square(even).mean() + tiny)
