"""Builds a decoder from its parts, if they go together."""

from tts_jax.adapt.learner import Learner
from tts_jax.decoding.decoder import Decoder
from tts_jax.drafters.base import Drafter, Shape, TrainableDrafter
from tts_jax.drafters.memory import Memoriser, MemoryDrafter
from tts_jax.drafters.model import ModelDrafter
from tts_jax.drafters.none import NoDrafter
from tts_jax.errors import InputError
from tts_jax.models.language_model import LanguageModel
from tts_jax.verify import RULES, AnyRule, RuleWithMemory, built_in_name
from tts_jax.verify.greedy_block import GreedyBlock


def decoder(
    target: LanguageModel,
    drafter: Drafter | None = None,
    *,
    rule: AnyRule | str = "spectr-gbv",
    learner: Learner | None = None,
    memoriser: Memoriser | None = None,
    drafts: int = 1,
    draft_length: int = 5,
    stride: int = 5,
    nodes: int | None = None,
    min_gain: float = 0.0,
    shortlist: int = 0,
) -> Decoder:
    """Composes a decoder.

    Args:
        target: The model whose text is wanted.
        drafter: What proposes tokens. None is plain decoding.
        rule: A name, or a `Rule`, `RuleWithMemory` or `TreeRule` of your own.
        learner: Trains the drafter. None leaves it frozen.
        memoriser: Fills the tables of a `MemoryDrafter`, which has one by default. Beside any other drafter,
            the memory then drafts where it is confident.
        drafts: K, the drafts in a round.
        draft_length: L, the tokens in a draft.
        stride: S, the rounds in a step, and so between two updates.
        nodes: The most drafted tokens that the target reads in a round; K·L unless given.
        min_gain: Ends drafting once another step promises fewer accepted tokens than this.
        shortlist: Drafts from among the drafter's this many likeliest tokens; 0 is all of them.
    """
    nodes = drafts * draft_length if nodes is None else nodes
    sizes = {"drafts": drafts, "draft_length": draft_length, "stride": stride, "nodes": nodes}
    for name, size in sizes.items():
        if size < 1:
            raise InputError(f"{name} must be at least 1, not {size}")
    if shortlist < 0:
        raise InputError(f"shortlist must be at least 0, not {shortlist}")
    if isinstance(rule, str) and rule not in RULES:
        raise InputError(f"unknown rule {rule!r}; choose from {', '.join(RULES)}")
    if drafter is not None:
        require_drafter(drafter)
        if not all(0 <= tap <= target.config.num_hidden_layers for tap in drafter.taps):
            raise InputError(f"taps {drafter.taps} must be from 0 to {target.config.num_hidden_layers}")
    if learner and not isinstance(drafter, TrainableDrafter):
        raise InputError("a learner needs a drafter with weights to train")
    chosen = RULES[rule] if isinstance(rule, str) else rule
    require_rule(chosen)
    if not built_in_name(chosen) and (drafter is None or isinstance(drafter, NoDrafter)):
        raise InputError("plain decoding has no drafts for your rule to verify; give a drafter")
    memoriser = memoriser or (Memoriser() if isinstance(drafter, MemoryDrafter) else None)
    shape = Shape(drafts, draft_length, nodes, min_gain, shortlist)
    composed = Decoder(target, drafter or NoDrafter(), chosen, learner, shape, stride, memoriser)
    if composed.joins and (isinstance(chosen, RuleWithMemory) or not built_in_name(chosen)):
        raise InputError("the memory's drafts are matched, so it cannot join in under gbv or a rule of yours")
    if isinstance(chosen, GreedyBlock) and (fault := _fault_for_gbv(composed)):
        raise InputError(f"gbv would not be exact: {fault}. spectr-gbv has no such limit")
    if drafter and draft_length > (drafter.longest_draft or draft_length):
        raise InputError(f"this drafter drafts at most {drafter.longest_draft} tokens, not {draft_length}")
    return composed


def require_drafter(drafter: object) -> None:
    if not isinstance(drafter, Drafter):
        raise InputError(
            f"a drafter must be an instance of a subclass of tts_jax.Drafter, not {drafter!r:.80}"
        )
    _require_hashable(drafter)


def require_rule(rule: object) -> None:
    if not callable(rule) or isinstance(rule, type):
        raise InputError(f"a rule must be a name, a function or a callable instance, not {rule!r:.80}")
    _require_hashable(rule)


def _require_hashable(part: object) -> None:
    """It is part of a compiled program's key."""
    try:
        hash(part)
    except TypeError as error:
        raise InputError(
            f"{type(part).__name__} must be hashable ({error}); make it a frozen dataclass with no arrays"
        ) from None


def _fault_for_gbv(composed: Decoder) -> str | None:
    """Later rounds finish a round's correction, with the distributions that it would have drafted from."""
    shape = composed.shape
    if isinstance(composed.drafter, NoDrafter):
        return None
    if not isinstance(composed.drafter, ModelDrafter):
        return "it needs a drafter that samples token by token from the text alone, such as a small model"
    if composed.adapts:
        return "it corrects a round in later ones, so the drafter must stay frozen"
    if shape.drafts > 1:
        return f"it verifies one draft, not {shape.drafts}"
    if shape.min_gain or shape.nodes < shape.length:
        return "it corrects a round in later ones, so every draft must have the same length"
    if shape.shortlist:
        return "it corrects a round with the drafter's whole distribution, so there can be no shortlist"
    return None
