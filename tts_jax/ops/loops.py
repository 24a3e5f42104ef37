"""Loops whose best form depends on the platform."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, UInt32

# An accelerator does about so many operations in the time that it takes to launch a kernel.
_WORK_AT_ONCE = 2**22


def scan[Carry](
    step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, stacks: Any
) -> tuple[Carry, Any]:
    """`lax.scan`, unrolled on a GPU, where the host would launch each step of a loop."""
    return jax.lax.platform_dependent(
        cuda=lambda: jax.lax.scan(step, carry, stacks, unroll=True),
        default=lambda: jax.lax.scan(step, carry, stacks),
    )


def repeat[Carry](step: Callable[[Array, Carry], Carry], start: Carry, count: Array, most: int) -> Carry:
    """A loop of `count` steps. An accelerator would stall to learn that number, so it masks `most`."""

    def masked(index: Array, carry: Carry) -> Carry:
        return jax.tree.map(functools.partial(jnp.where, index < count), step(index, carry), carry)

    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.fori_loop(0, count, step, start),
        default=lambda: jax.lax.fori_loop(0, most, masked, start, unroll=True),
    )


def when[Value](needed: Bool[Array, ""], change: Callable[[Value], Value], value: Value) -> Value:
    """`change(value)`, which must do nothing unless it is `needed`. An accelerator would stall to skip it."""
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(needed, change, lambda same: same, value), default=lambda: change(value)
    )


def last_true(
    holds: Callable[[UInt32[Array, " G"]], Bool[Array, " G"]],
    bits: int,
    work: int,
    needed: Bool[ArrayLike, ""] = True,
) -> UInt32[Array, ""]:
    """The greatest number of so many `bits` that `holds`, or 0 if none does or it is not `needed`.

    Every number below one that holds should hold too. A CPU bisects. An accelerator pays for each step
    and hardly for its width, so it tries many numbers at once, if each takes little `work`.
    """

    def refine(found: Array, shift: ArrayLike, width: int) -> Array:
        tried = found | (jnp.arange(1, 2**width, dtype=jnp.uint32) << jnp.uint32(shift))
        return jnp.where(holds(tried) & needed, tried, found).max()

    def bisect() -> Array:
        steps = bits * jnp.int32(needed)
        return jax.lax.fori_loop(0, steps, lambda step, x: refine(x, bits - 1 - step, 1), jnp.uint32(0))

    def in_wide_steps() -> Array:
        found, width = jnp.uint32(0), min(max((_WORK_AT_ONCE // work).bit_length(), 1), 8)
        for unknown in range(bits, 0, -width):
            found = refine(found, max(unknown - width, 0), min(width, unknown))
        return found

    return jax.lax.platform_dependent(cpu=bisect, default=in_wide_steps)
