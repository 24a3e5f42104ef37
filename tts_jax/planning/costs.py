"""What a round costs, estimated from the sizes of the models and the kind of device.

A measured time would differ from one run to the next, and with it the plan and the text of a seed.
Only the ratios of these estimates matter.
"""

from typing import NamedTuple

from tts_jax.planning.plan import Cost, Work

# LoRA's share of a pass of the drafter, and an update in passes over the rounds that it learns from.
_ADAPTER, _UPDATE = 1.15, 3.5


class Speeds(NamedTuple):
    """Nominal figures for one device.

    Attributes:
        bandwidth: Bytes a second.
        products: Multiplications a second.
        layer_seconds: What a layer takes beside reading and multiplying.
        logit_seconds: What sampling takes for each logit.
    """

    bandwidth: float
    products: float
    layer_seconds: float
    logit_seconds: float

    def seconds(self, read: float, multiplied: float) -> float:
        """Reading and multiplying overlap, though not perfectly."""
        return ((read / self.bandwidth) ** 4 + (multiplied / self.products) ** 4) ** 0.25


class ModelSize(NamedTuple):
    """The part of a model that one device holds.

    Attributes:
        dense_bytes: What every token reads.
        expert_share: The share of `expert_bytes` that one token reads.
        weight_bytes: Of one weight.
        cache_bytes: For each token in the cache.
        cache_products: What it takes for one token to attend to one other.
    """

    layers: int
    vocabulary: int
    dense_bytes: int
    expert_bytes: int
    expert_share: float
    weight_bytes: float
    cache_bytes: int
    cache_products: float

    def bytes_read(self, tokens: float) -> float:
        """It takes the tokens to choose their experts independently."""
        return self.dense_bytes + (1 - (1 - self.expert_share) ** tokens) * self.expert_bytes


class Estimates(NamedTuple):
    """The costs of rounds in which each device has `rows` rows of about `length` tokens.

    Attributes:
        parallel: Whether the drafter guesses a whole draft in one pass.
        listens: Whether it reads in plain rounds too.
    """

    speeds: Speeds
    target: ModelSize
    drafter: ModelSize | None
    parallel: bool
    listens: bool
    stride: int
    rows: int = 1
    length: float = 0

    def round(self, work: Work) -> Cost:
        if (shape := work.shape) is None:
            return Cost(self._pass(self.target, 1) + self.listens * self._pass(self.drafter, 1))
        verifying, adapter = self._pass(self.target, 1 + shape.nodes), _ADAPTER if work.adapted else 1
        first = adapter * self._pass(self.drafter, 1 + shape.length if self.parallel else 2)
        later = 0 if self.parallel else adapter * self._pass(self.drafter, shape.drafts)
        levels = shape.length - 1
        if not (shape.min_gain and levels and self.drafter):
            return Cost(verifying + first + levels * later)
        # Nodes that were not drafted are not multiplied either.
        fewest = self._pass(self.target, 1 + min(shape.drafts, shape.nodes))
        return Cost(fewest + first, later + (verifying - fewest) / levels)

    def update(self, work: Work) -> float:
        assert work.shape is not None
        return _UPDATE * self._pass(self.drafter, self.stride * (1 + work.shape.nodes))

    def _pass(self, model: ModelSize | None, width: int) -> float:
        if model is None:
            return 0
        speeds, tokens, held = self.speeds, self.rows * width, self.rows * self.length
        return (
            speeds.seconds(model.bytes_read(tokens), tokens * model.bytes_read(1) / model.weight_bytes)
            + speeds.seconds(held * model.cache_bytes, held * width * model.cache_products)
            + model.layers * speeds.layer_seconds
            + tokens * model.vocabulary * speeds.logit_seconds
        )
