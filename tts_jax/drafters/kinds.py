"""The kinds of drafter with weights: which one a config describes, and whether it suits a target."""

from collections.abc import Mapping
from typing import Any

from tts_jax.drafters import dflash, draft_config, eagle3, mtp, pard
from tts_jax.drafters.feedback import FeedbackDrafter
from tts_jax.drafters.model import ModelDrafter
from tts_jax.drafters.network import DraftNetwork
from tts_jax.drafters.neural import NeuralDrafter
from tts_jax.errors import CheckpointError, InputError
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Network

KINDS: dict[type[DraftNetwork[Any]], type[NeuralDrafter]] = {
    dflash.DFlashModel: dflash.DFlashDrafter,
    eagle3.Eagle3Model: FeedbackDrafter,
    pard.PardModel: pard.PardDrafter,
    mtp.MtpModel: FeedbackDrafter,
}
"""Each network, and what drafts with it. The first that recognises a config has it."""


def recognise(config: Mapping[str, Any]) -> Network[Any]:
    """The network that a `config.json` describes: a drafter's, or else a language model."""
    if "peagle" in draft_config.names(config):
        raise CheckpointError("P-EAGLE drafters are not supported")
    for network in KINDS:
        if model := network.recognise(config):
            return model
    if kind := config.get("speculators_model_type"):
        raise CheckpointError(f"speculators of type {kind!r} are not supported")
    return LanguageModel.from_config(config)


def drafter_for(
    target: LanguageModel,
    model: Network[Any],
    *,
    window: int | None = None,
    taps: tuple[int, ...] | None = None,
) -> NeuralDrafter:
    """Pairs a network with its target.

    Args:
        target: Whose features the drafter may read, and whose embedding and head it may borrow.
        model: Any network that `recognise` gives.
        window: The drafter attends to no more than this many of the latest positions.
        taps: Replaces the checkpoint's: after how many of the target's layers each feature is taken.
    """
    layers = target.config.num_hidden_layers
    kind: type[NeuralDrafter] = ModelDrafter
    own_taps: tuple[int, ...] = ()
    expected: dict[str, int | None] = {}
    if isinstance(model, DraftNetwork):
        kind, own_taps, expected = KINDS[type(model)], model.taps(layers), model.target_sizes

    if model.config.recurrent_layers:
        raise CheckpointError("a model with recurrent layers can draft only through its MTP head")
    for key, value in expected.items():
        if value not in (None, actual := getattr(target.config, key)):
            raise CheckpointError(f"it was made for a target with {key} {value}, not {actual}")
    if taps is not None and len(taps) != len(own_taps):
        raise InputError(f"it reads {len(own_taps)} features, but {len(taps)} taps were given")
    if not all(0 <= tap <= layers for tap in taps or own_taps):
        raise CheckpointError(f"it reads features after layers {taps or own_taps}, of a target with {layers}")
    return kind(model, window=window, features=taps or own_taps)
