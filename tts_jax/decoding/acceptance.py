"""From the target's logits over a tree to the tokens that each row commits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Key, PRNGKeyArray, UInt32

from tts_jax import ops
from tts_jax.core.rows import gather_rows, where_rows
from tts_jax.core.sampling import Distribution, probabilities
from tts_jax.core.steering import only
from tts_jax.core.tree import NO_TOKEN, Tree
from tts_jax.decoding.logprobs import Likeliest
from tts_jax.decoding.state import Judgement, RoundInfo, State, Status
from tts_jax.drafters.base import Proposal
from tts_jax.verify import AnyRule, Coupled, Rule, RuleWithMemory, Verdict, coupled, match
from tts_jax.verify.matching import walk
from tts_jax.verify.shortlist import on_shortlists


def accept(
    rule: AnyRule,
    keys: Key[Array, " B"],
    state: State,
    proposal: Proposal,
    logits: Float[Array, "B N V"],
    allowed: UInt32[ArrayLike, "B N W"] | None = None,
) -> Judgement:
    """Only the tokens `allowed` after a node can follow it, if any are given."""
    tree = proposal.tree
    drafted = jnp.where(tree.ancestry(), tree.tokens[:, None], NO_TOKEN)[..., 1:]
    masked = logits if allowed is None else only(allowed, logits)
    wanted = probabilities(masked, state.sampling, state.transcript, drafted)
    memory = state.rule

    def couple(rule: Coupled = coupled) -> Verdict:
        return jax.vmap(rule)(state.keys, tree, wanted.probs, state.transcript.lengths, wanted.tokens)

    if isinstance(rule, Coupled):
        verdict = couple(rule)
    else:
        judge = jax.vmap(functools.partial(_judge, rule))
        verdict, memory = judge(keys, tree, proposal.distribution, wanted, memory)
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
    """The verdict of one row that samples."""
    tree, draft_probs, target_probs, token_of = on_shortlists(key, tree, proposed, wanted)
    if tree.kind == "ranked":
        verdict = match(key, tree, target_probs)
    else:
        assert draft_probs is not None, "independent drafts come with their distributions"
        if isinstance(rule, RuleWithMemory):
            verdict, memory = rule(key, tree, draft_probs, target_probs, memory)
        else:
            verdict = rule(key, tree, draft_probs, target_probs)
    return verdict._replace(token=token_of(verdict)), memory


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
