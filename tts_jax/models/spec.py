"""What sets one layer apart from another, and the period in which a model's layers repeat."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

RopeKind = Literal["global", "local", "none"]


class LayerSpec(NamedTuple):
    """Layers with equal specs have the same tensors and run the same code.

    Attributes:
        window: A token sees only those that are fewer positions away.
        window_from_root: Whether a block's tokens all share the window that ends before the block.
        rope: Which of the config's RoPEs it has, if any.
        causal: Whether a token is blind to later ones in its block.
    """

    mixer: Literal["attention", "deltanet"] = "attention"
    mlp: Literal["dense", "sparse"] = "dense"
    window: int | None = None
    window_from_root: bool = False
    causal: bool = True
    rope: RopeKind = "global"


def slots(specs: Sequence[LayerSpec]) -> list[tuple[LayerSpec, int]]:
    """Each spec of the shortest period p, and how many layers have it. Slot j holds layers j, j + p, ..."""
    period = next(p for p in range(1, len(specs) + 1) if specs[p:] == specs[:-p])
    return [(specs[slot], len(specs[slot::period])) for slot in range(period)]
