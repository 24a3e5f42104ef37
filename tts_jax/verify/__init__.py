"""Verification rules: which drafted tokens to keep so that the text has the target's distribution.

The rules are pure functions of one row's arrays, and know nothing of models.
"""

from tts_jax.verify.base import Rule, RuleWithMemory, TreeRule, Verdict, from_arrays, verify_drafts
from tts_jax.verify.greedy_block import gbv
from tts_jax.verify.matching import Coupled, coupled, match
from tts_jax.verify.splits import Fork, Split, Splitter
from tts_jax.verify.transport import Odds, Transport, balanced, spectr, spectr_gbv, token

AnyRule = Rule | RuleWithMemory | TreeRule | Coupled

RULES: dict[str, AnyRule] = {
    "spectr-gbv": spectr_gbv,
    "balanced": balanced,
    "coupled": coupled,
    "token": token,
    "spectr": spectr,
    "gbv": gbv,
}
# A copy, since a function that a caller puts in `RULES` is still the caller's.
_BUILT_IN = dict(RULES)


def built_in_name(rule: AnyRule) -> str | None:
    """None for a rule of the caller's, which nothing may stand in for."""
    return next((name for name, each in _BUILT_IN.items() if each == rule), None)


__all__ = [
    "RULES",
    "AnyRule",
    "Coupled",
    "Fork",
    "Odds",
    "Rule",
    "RuleWithMemory",
    "Split",
    "Splitter",
    "Transport",
    "TreeRule",
    "Verdict",
    "balanced",
    "built_in_name",
    "coupled",
    "from_arrays",
    "gbv",
    "match",
    "spectr",
    "spectr_gbv",
    "token",
    "verify_drafts",
]
