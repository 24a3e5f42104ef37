"""From the target's logits over a tree to the tokens that each row commits."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray

from tts_jax import ops
from tts_jax.core.rows import gather_rows, where_rows
from tts_jax.core.sampling import Distribution, probabilities
from tts_jax.core.steering import Steering, only
from tts_jax.core.tree import NO_TOKEN, Tree
from tts_jax.decoding.logprobs import Likeliest
from tts_jax.decoding.state import Judgement, RoundInfo, State, Status
from tts_jax.drafters.base import Proposal
from tts_jax.errors import InputError
from tts_jax.verify import (
    AnyRule,
    Coupled,
    Rule,
    RuleWithMemory,
    TreeRule,
    Verdict,
    built_in_name,
    coupled,
    match,
    token,
)
from tts_jax.verify.certain import as_drafts
from tts_jax.verify.matching import walk
from tts_jax.verify.shortlist import on_shortlists


def accept(
    rule: AnyRule,
    keys: Key[Array, " B"],
    state: State,
    proposal: Proposal,
    logits: Float[Array, "B N V"],
    steering: Steering | None = None,
) -> Judgement:
    """With `steering`, the proposal has its tree."""
    tree, (allowed, guessed) = (
        proposal.tree,
        (steering.allowed, steering.guessed) if steering else (None, None),
    )
    if proposal.distribution is None:
        # Tokens with no distribution behind them are guesses, however their tree was built.
        tree = dataclasses.replace(tree, routes=None)
    drafted = jnp.where(tree.ancestry(), tree.tokens[:, None], NO_TOKEN)[..., 1:]
    masked = logits if allowed is None else only(allowed, logits)
    wanted = probabilities(masked, state.sampling, state.transcript, drafted)
    memory = state.rule

    def couple(rule: Coupled = coupled) -> Verdict:
        return jax.vmap(rule)(state.keys, tree, wanted.probs, state.transcript.lengths, wanted.tokens)

    def match_all() -> Verdict:
        ranked = dataclasses.replace(tree, routes=None)
        return jax.vmap(functools.partial(_judge, token))(keys, ranked, None, wanted, None)[0]

    if isinstance(rule, Coupled):
        verdict = couple(rule)
    elif isinstance(rule, TreeRule):
        verdict = jax.vmap(functools.partial(_judge_any_tree, rule))(keys, tree, wanted, masked)
    elif not built_in_name(rule):
        # The caller's rule need not be exact, so matching must never stand in for it.
        drafts = jax.vmap(as_drafts)(tree, proposal.distribution, wanted, state.sampling.is_matched)
        verdict, memory = jax.vmap(functools.partial(_judge, rule))(keys, *drafts, wanted, memory)
    else:
        judge = jax.vmap(functools.partial(_judge, rule))
        verdict, memory = judge(keys, tree, proposal.distribution, wanted, memory)
        if tree.kind == "independent" and guessed is not None:
            matched = guessed & ~state.sampling.is_matched
            verdict = ops.when(
                matched.any(), lambda others: where_rows(matched, match_all(), others), verdict
            )
        if tree.kind == "independent":
            # Temperature is data, so a greedy row's tree is matched beside the rule.
            best = wanted.tokens_at(ops.largest(wanted.probs, 1)[1])[..., 0]
            verdict = where_rows(state.sampling.is_greedy, jax.vmap(walk)(tree, best), verdict)
        if state.sampling.coupled is not None:
            chosen = state.sampling.is_matched & ~state.sampling.is_greedy
            verdict = ops.when(chosen.any(), lambda others: where_rows(chosen, couple(), others), verdict)
    path, tokens, counts = jax.vmap(Tree.continuation)(tree, *verdict)

    normalisers = ops.logsumexp(logits)
    rows = jnp.arange(len(tokens))[:, None]
    logprobs = logits[rows, path, tokens] - normalisers[rows, path]
    failed = (tree.valid & ~jnp.isfinite(normalisers)).any(-1)

    counts, status = _cut(state, tokens, jnp.where(failed, 0, counts))
    status = jnp.where(state.live, jnp.where(failed, Status.FAILED, status), state.status)
    likeliest = None
    if (asks := state.sampling.lists_likeliest) is not None:
        likeliest = ops.when(
            jnp.any(asks),
            lambda _: Likeliest.of(gather_rows(logits, path), gather_rows(normalisers, path)),
            Likeliest.blank(path.shape, logits.shape[-1]),
        )
    return Judgement(path, RoundInfo(tokens, logprobs, counts, status), memory, likeliest)


def _judge(
    rule: Rule | RuleWithMemory,
    key: PRNGKeyArray,
    tree: Tree,
    proposed: Distribution | None,
    wanted: Distribution,
    memory: Any,
) -> tuple[Verdict, Any]:
    """The verdict of one row."""
    tree, draft_probs, target_probs, token_of = on_shortlists(key, tree, proposed, wanted)
    if tree.kind == "ranked":
        verdict = match(key, tree, target_probs)
    else:
        assert draft_probs is not None
        if isinstance(rule, RuleWithMemory):
            verdict, memory = rule(key, tree, draft_probs, target_probs, memory)
        else:
            verdict = rule(key, tree, draft_probs, target_probs)
    verdict = _checked(verdict)
    return verdict._replace(token=token_of(verdict)), memory


def _judge_any_tree(
    rule: TreeRule, key: PRNGKeyArray, tree: Tree, wanted: Distribution, logits: Float[Array, "N V"]
) -> Verdict:
    probs = wanted.probs
    if wanted.tokens is not None:
        probs = jnp.zeros_like(logits).at[jnp.arange(len(logits))[:, None], wanted.tokens].add(probs)
    return _checked(rule(key, tree, probs, logits))


def _checked(verdict: object) -> Verdict:
    parts = [jnp.asarray(x) for x in jax.tree.leaves(verdict)]
    if len(parts) != 2 or any(x.ndim or not jnp.issubdtype(x.dtype, jnp.integer) for x in parts):
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in parts)
        raise InputError(f"a rule must return a Verdict of two integers, a node and a token, not ({given})")
    return Verdict(*(x.astype(jnp.int32) for x in parts))


def _cut(
    state: State, tokens: Int[Array, "B L+1"], counts: Int[Array, " B"]
) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
    """Shortens each row's tokens to its cap, its room in the cache and its first end token."""
    room = state.transcript.capacity - state.transcript.lengths
    counts = jnp.where(state.live, jnp.minimum(counts, jnp.minimum(room, state.tokens_left)), 0)
    ends = jax.vmap(jnp.isin)(tokens, state.sampling.end_tokens)
    ends &= jnp.arange(tokens.shape[1]) < counts[:, None]
    stopped, capped = ends.any(-1), counts == state.tokens_left
    status = jnp.where(stopped, Status.STOPPED, jnp.where(capped, Status.CAPPED, Status.RUNNING))
    return jnp.where(stopped, ends.argmax(-1) + 1, counts), status
