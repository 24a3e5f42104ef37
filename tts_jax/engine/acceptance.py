"""From the target's logits over a tree to the tokens that each row commits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from tts_jax.drafters.base import Proposal
from tts_jax.engine.state import RoundInfo, State, Status
from tts_jax.rows import where_rows
from tts_jax.sampling import NO_TOKEN, probabilities
from tts_jax.tree import Tree
from tts_jax.verify import Rule, match


def accept(
    rule: Rule, keys: Key[Array, " B"], state: State, proposal: Proposal, logits: Float[Array, "B N V"]
) -> tuple[Int[Array, "B L+1"], RoundInfo]:
    """Returns the accepted path, from the root, and the token that follows each of its nodes."""
    tree = proposal.tree
    drafted = jnp.where(tree.ancestry(), tree.tokens[:, None], NO_TOKEN)[..., 1:]
    target_probs = probabilities(logits, state.sampling, state.transcript, drafted)
    verdict = jax.vmap(match)(keys, tree, target_probs)
    if tree.kind == "independent":
        assert proposal.probs is not None, "independent drafts come with their distributions"
        sampled = jax.vmap(rule)(keys, tree, proposal.probs, target_probs)
        verdict = where_rows(state.sampling.is_greedy, verdict, sampled)
    path, tokens, counts = jax.vmap(Tree.continuation)(tree, *verdict)

    normalisers = jax.nn.logsumexp(logits, axis=-1)
    rows = jnp.arange(len(tokens))[:, None]
    logprobs = logits[rows, path, tokens] - normalisers[rows, path]
    failed = (tree.valid & ~jnp.isfinite(normalisers)).any(-1)

    counts, status = _cut(state, tokens, jnp.where(failed, 0, counts))
    status = jnp.where(state.live, jnp.where(failed, Status.FAILED, status), state.status)
    return path, RoundInfo(tokens, logprobs, counts, status)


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
