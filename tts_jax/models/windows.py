"""The keys from which a family tells which of its layers have a sliding window."""

from typing import Self

import pydantic
from pydantic import NonNegativeInt, PositiveInt

SLIDING, FULL = "sliding_attention", "full_attention"


class WindowKeys(pydantic.BaseModel, frozen=True):
    num_hidden_layers: PositiveInt
    layer_types: tuple[str, ...] | None = None
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    sliding_window_pattern: PositiveInt = 1

    @pydantic.model_validator(mode="after")
    def _layer_types_fit(self) -> Self:
        if self.layer_types and SLIDING in self.layer_types:
            if len(self.layer_types) != self.num_hidden_layers:
                raise ValueError(f"there are {len(self.layer_types)} layer_types, not one for each layer")
            if not self.size:
                raise ValueError(f"layer_types name {SLIDING}, but there is no sliding_window in use")
        return self

    @property
    def size(self) -> int | None:
        return (self.sliding_window or None) if self.use_sliding_window else None

    def window(self, layer: int, by_default: bool) -> int | None:
        """As `layer_types` say. Without them, `by_default` says whether this layer has the window."""
        slides = self.layer_types[layer : layer + 1] == (SLIDING,) if self.layer_types else by_default
        return self.size if slides else None
