"""The operations that take the time, and the only code that knows which platform it runs on.

Each has a reference in `jax.numpy`, which runs anywhere and defines the gradients. A CPU has kernels
of our own, and an accelerator has some that are checked on the device first.
"""

from tts_jax.ops.attention import attention
from tts_jax.ops.gated import gated_linear, gates_and_units, swiglu
from tts_jax.ops.grouped import grouped_linear
from tts_jax.ops.heads import HeadNorms, Rotation, rms_norm, split_heads
from tts_jax.ops.linear import contract, linear, lookup
from tts_jax.ops.loops import last_true, repeat, scan, when
from tts_jax.ops.matrices import BlockScaled, InStack, LowRank, Matrix, Mxfp4, Quantised, Stored
from tts_jax.ops.pages import KeyValues, Pages, Visible, write, zeros
from tts_jax.ops.solve import solve_lower
from tts_jax.ops.vocabulary import largest, logsumexp, softmax

__all__ = [
    "BlockScaled",
    "HeadNorms",
    "InStack",
    "KeyValues",
    "LowRank",
    "Matrix",
    "Mxfp4",
    "Pages",
    "Quantised",
    "Rotation",
    "Stored",
    "Visible",
    "attention",
    "contract",
    "gated_linear",
    "gates_and_units",
    "grouped_linear",
    "largest",
    "last_true",
    "linear",
    "logsumexp",
    "lookup",
    "repeat",
    "rms_norm",
    "scan",
    "softmax",
    "solve_lower",
    "split_heads",
    "swiglu",
    "when",
    "write",
    "zeros",
]
