"""Verification rules: which drafted tokens to keep so that the text has the target's law.

The rules are pure functions of one row's arrays, and know nothing of models.
"""

from tts_jax.verify.base import Rule, Verdict, verify_drafts
from tts_jax.verify.matching import match
from tts_jax.verify.spectr_gbv import spectr_gbv
from tts_jax.verify.token import token

RULES: dict[str, Rule] = {"spectr-gbv": spectr_gbv, "token": token}

__all__ = ["RULES", "Rule", "Verdict", "match", "spectr_gbv", "token", "verify_drafts"]
