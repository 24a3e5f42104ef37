"""Turns options and the device's defaults into a decoder."""

from tts_jax.adapt.learner import Learner, clipped_adam
from tts_jax.adapt.losses import LOSSES
from tts_jax.adapt.parameters import FullWeights, LoRA, Parameterisation
from tts_jax.drafters.base import Drafter, Shape
from tts_jax.drafters.model import ModelDrafter
from tts_jax.drafters.ngram import NgramDrafter
from tts_jax.drafters.none import NoDrafter
from tts_jax.engine.decoder import Decoder, decoder
from tts_jax.errors import InputError
from tts_jax.models.language_model import LanguageModel
from tts_jax.options import EngineOptions
from tts_jax.runtime import defaults

WEIGHTLESS_DRAFTERS: dict[str, Drafter] = {"none": NoDrafter(), "ngram": NgramDrafter()}


def assemble(
    options: EngineOptions,
    device: defaults.DeviceDefaults,
    target: LanguageModel,
    drafter: LanguageModel | str,
    saved: Parameterisation | None,
) -> Decoder:
    """`drafter` is a model or a weightless drafter's name; `saved` is the kind of a loaded adapter."""
    if isinstance(drafter, str):
        if options.adapt == "on" or options.adapter:
            raise InputError(f"the drafter {drafter!r} has no weights to adapt; name a model as the drafter")
        chosen, learner = WEIGHTLESS_DRAFTERS[drafter], None
    else:
        chosen, learner = ModelDrafter(drafter), _learner(options, device, saved)
    trains = learner is not None and learner.optimizer is not None
    shape = _shape(options, device.shape)
    return decoder(
        target,
        chosen,
        rule=options.verify,
        learner=learner,
        drafts=shape.drafts,
        draft_length=shape.length,
        nodes=shape.nodes,
        min_gain=shape.min_gain,
        stride=options.stride or (device.stride if trains else device.frozen_stride),
    )


def _shape(options: EngineOptions, default: Shape) -> Shape:
    """A given L is always drafted in full. Whichever of K and L is not given follows the default."""
    if length := options.draft_length:
        drafts = options.drafts or max(1, min(default.drafts, default.nodes // length))
        return Shape(drafts, length, drafts * length)
    drafts = options.drafts or default.drafts
    return default._replace(
        drafts=drafts, nodes=max(default.length, default.nodes * drafts // default.drafts)
    )


def _learner(
    options: EngineOptions, device: defaults.DeviceDefaults, saved: Parameterisation | None
) -> Learner | None:
    trains = _parameterisation(options, saved)
    if not {"on": True, "off": False, "auto": device.adapts}[options.adapt]:
        return Learner(optimizer=None, trains=saved) if saved else None
    full = isinstance(trains, FullWeights)
    if full and options.adapt_scope == "request" and device.batch_size > 1:
        raise InputError("full weights under scope 'request' need a batch size of 1")
    return Learner(
        optimizer=clipped_adam(options.learning_rate or defaults.LEARNING_RATES["full" if full else "lora"]),
        trains=trains,
        loss=LOSSES[options.adapt_loss],
        proximity=options.adapt_proximity,
        depth_decay=options.adapt_depth_decay,
        scope=options.adapt_scope,
        pipelined=options.adapt_timing == "pipelined",
    )


def _parameterisation(options: EngineOptions, saved: Parameterisation | None) -> Parameterisation:
    rank = options.lora_rank or (saved if isinstance(saved, LoRA) else LoRA()).rank
    asked = FullWeights() if options.adapt_weights == "full" else LoRA(rank, alpha=2.0 * rank)
    if saved and (options.adapt_weights or options.lora_rank) and asked != saved:
        raise InputError(f"the adapter is {saved}, but the options ask for {asked}; leave them out")
    return saved or asked
