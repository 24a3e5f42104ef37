"""Turns options and the device's defaults into a decoder, and a menu for the planner."""

from tts_jax.adapt.learner import Learner, clipped_adam
from tts_jax.adapt.losses import LOSSES
from tts_jax.adapt.parameters import FullWeights, LoRA, Parameterisation
from tts_jax.decoding.compose import decoder
from tts_jax.decoding.decoder import Decoder
from tts_jax.drafters.base import Drafter, Shape, TrainableDrafter
from tts_jax.drafters.memory import Memoriser, MemoryDrafter
from tts_jax.drafters.neural import NeuralDrafter
from tts_jax.drafters.ngram import NgramDrafter
from tts_jax.drafters.none import NoDrafter
from tts_jax.errors import InputError
from tts_jax.loading import defaults
from tts_jax.models.language_model import LanguageModel
from tts_jax.options import MAX_DRAFTED_TOKENS, EngineOptions
from tts_jax.planning.plan import Menu
from tts_jax.verify import RULES, AnyRule, RuleWithMemory, built_in_name

WEIGHTLESS_DRAFTERS: dict[str, Drafter] = {
    "none": NoDrafter(),
    "ngram": NgramDrafter(),
    "memory": MemoryDrafter(),
}


def menu_for(
    options: EngineOptions,
    device: defaults.DeviceDefaults,
    drafter: Drafter,
    rows: int,
    rule: AnyRule | None = None,
) -> Menu:
    """A `rule` takes the place of the one that the options name."""
    rule = RULES[options.verify] if rule is None else rule
    remembers = isinstance(rule, RuleWithMemory)
    adapt, weightless = options.adapt, not isinstance(drafter, TrainableDrafter)
    if isinstance(drafter, MemoryDrafter):
        # It learns for nothing, so there is no training to plan.
        adapt = "off"
    elif weightless and (adapt == "on" or options.adapter):
        names = (name for name, each in WEIGHTLESS_DRAFTERS.items() if each == drafter)
        name = next(names, type(drafter).__name__)
        raise InputError(
            f"the drafter {name!r} has no weights to adapt; name a model as the drafter, or memory"
        )
    if adapt == "auto" and (weightless or remembers):
        adapt = "off"

    # A given value or rule is obeyed in every round, and gbv could not finish a correction in a plain one.
    given = options.drafts or options.draft_length or not built_in_name(rule)
    free = not (given or adapt == "on" or remembers)
    stride = options.stride or defaults.STRIDE
    return Menu(
        shapes=(_fixed(options, device),) if remembers else _shapes(options, device, drafter, rows),
        plain=free or isinstance(drafter, NoDrafter),
        drafts=not isinstance(drafter, NoDrafter),
        adapt=adapt,
        stride=stride,
        spaces_updates=options.stride is None,
        patience=device.patience,
        pretrained=options.adapter is not None and not weightless,
    )


def decoder_for(
    options: EngineOptions,
    menu: Menu,
    target: LanguageModel,
    drafter: Drafter,
    saved: Parameterisation | None,
    rule: AnyRule | None = None,
) -> Decoder:
    """`saved` is the kind of a loaded adapter. A `rule` takes the place of the one that the options name."""
    shape = menu.shapes[0]
    if isinstance(drafter, TrainableDrafter) and not isinstance(drafter, NeuralDrafter):
        if options.adapt_weights == "lora" or options.lora_rank:
            raise InputError(f"LoRA needs this package's layers, so {type(drafter).__name__} trains in full")
        options = options.model_copy(update={"adapt_weights": "full"})
    return decoder(
        target,
        drafter,
        rule=options.verify if rule is None else rule,
        learner=_learner(options, menu.adapt != "off", saved),
        memoriser=_memoriser(options, drafter),
        drafts=shape.drafts,
        draft_length=shape.length,
        nodes=shape.nodes,
        min_gain=shape.min_gain,
        shortlist=shape.shortlist,
        stride=menu.stride,
    )


def _memoriser(options: EngineOptions, drafter: Drafter) -> Memoriser | None:
    if options.join_memory and not isinstance(drafter, NeuralDrafter | MemoryDrafter | NoDrafter):
        raise InputError(
            "join_memory needs a drafter that runs a network; name memory as the drafter instead"
        )
    if options.join_memory and isinstance(drafter, NeuralDrafter):
        return Memoriser(options.adapt_scope)
    if not isinstance(drafter, MemoryDrafter):
        return None
    if options.adapter and options.adapt_scope == "request":
        raise InputError("a saved memory is shared by all requests, so it cannot go with the scope 'request'")
    return Memoriser(options.adapt_scope, learns=options.adapt != "off")


def _fixed(options: EngineOptions, device: defaults.DeviceDefaults) -> Shape:
    """A rule's memory is made for one length of draft."""
    drafts, length = options.drafts or 1, options.draft_length or min(device.nodes(1), defaults.GBV_LENGTH)
    return Shape(drafts, length, drafts * length)


def _shapes(
    options: EngineOptions, device: defaults.DeviceDefaults, drafter: Drafter, rows: int
) -> tuple[Shape, ...]:
    """The device's shapes as the options allow them, with its guess for so many rows first."""
    guess = max(
        (shape for shape in device.shapes if shape.nodes <= device.nodes(rows)), key=lambda s: s.nodes
    )
    affordable = (shape for shape in device.shapes if rows * shape.nodes <= 2 * device.free_rows)
    others = () if isinstance(drafter, NoDrafter) else affordable
    return tuple(dict.fromkeys(_obeying(options, _suiting(drafter, shape)) for shape in (guess, *others)))


def _suiting(drafter: Drafter, shape: Shape) -> Shape:
    length = max(shape.length, min(drafter.free_length, shape.nodes))
    length = min(length, drafter.longest_draft or length)
    return shape._replace(length=length, nodes=min(shape.nodes, shape.drafts * length))


def _obeying(options: EngineOptions, shape: Shape) -> Shape:
    """A given L is always drafted in full. A given K scales the nodes."""
    if length := options.draft_length:
        drafts = options.drafts or max(1, min(shape.drafts, shape.nodes // length))
        return Shape(drafts, length, drafts * length)
    drafts = options.drafts or shape.drafts
    nodes = min(max(shape.length, shape.nodes * drafts // shape.drafts), MAX_DRAFTED_TOKENS)
    return shape._replace(drafts=drafts, nodes=nodes)


def _learner(options: EngineOptions, trains: bool, saved: Parameterisation | None) -> Learner | None:
    weights = _parameterisation(options, saved)
    if not trains:
        return Learner(optimizer=None, trains=saved) if saved else None
    if (
        isinstance(weights, FullWeights)
        and options.adapt_scope == "request"
        and (options.batch_size or 1) > 1
    ):
        raise InputError("full weights under scope 'request' need a batch size of 1")
    return Learner(
        optimizer=clipped_adam(options.learning_rate or weights.learning_rate),
        trains=weights,
        loss=LOSSES[options.adapt_loss],
        proximity=options.adapt_proximity,
        depth_decay=options.adapt_depth_decay,
        scope=options.adapt_scope,
        pipelined=options.adapt_timing == "pipelined",
        latest_only=options.adapt_rounds == "latest",
    )


def _parameterisation(options: EngineOptions, saved: Parameterisation | None) -> Parameterisation:
    rank = options.lora_rank or (saved if isinstance(saved, LoRA) else LoRA()).rank
    asked = FullWeights() if options.adapt_weights == "full" else LoRA(rank, alpha=2.0 * rank)
    if saved and (options.adapt_weights or options.lora_rank) and asked != saved:
        raise InputError(f"the adapter is {saved}, but the options ask for {asked}; leave them out")
    return saved or asked
