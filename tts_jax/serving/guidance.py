"""Walks each row's grammar over its draft, on the host. A row with no grammar has None for a matcher."""

import collections
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt32

from tts_jax.core.steering import WORD, Opening, Steering
from tts_jax.core.tree import NO_TOKEN, Tree
from tts_jax.text.grammar import Matcher

LONGEST_RUN = 7
"""The most forced tokens in a round that has no draft."""

_ANYTHING = np.uint32(2**WORD - 1)


def opening(matchers: Sequence[Matcher | None], vocabulary: int) -> Opening:
    forced = np.full((len(matchers), LONGEST_RUN), NO_TOKEN, np.int32)
    allowed = _no_limits(len(matchers), vocabulary=vocabulary)
    for row, matcher in enumerate(matchers):
        if matcher:
            allowed[row], length = matcher.allowed(), 0
            while length < LONGEST_RUN and (token := _forced(allowed[row], matcher)) is not None:
                matcher.advance(token)
                forced[row, length], allowed[row], length = token, matcher.allowed(), length + 1
            matcher.go_back(length)
    return Opening(forced, allowed)


def roots(rows: int) -> Tree:
    """Empty drafts with room for a run of forced tokens. The device knows the token at each root."""
    zeros = np.zeros((rows, 1 + LONGEST_RUN), np.int32)
    return Tree(zeros, zeros, zeros == np.arange(1 + LONGEST_RUN), routes=None, depth=LONGEST_RUN)  # type: ignore[arg-type]


def steer(matchers: Sequence[Matcher | None], drafts: Tree, vocabulary: int) -> Steering:
    """Drops the tokens that a grammar refuses, and fills their nodes with those that it forces."""
    tokens, parents, valid = (np.array(each) for each in (drafts.tokens, drafts.parents, drafts.valid))
    origins = np.where(valid, np.arange(valid.shape[1], dtype=np.int32), -1)
    allowed = _no_limits(*valid.shape, vocabulary=vocabulary)
    for row, matcher in enumerate(matchers):
        if matcher:
            nodes = _walk(matcher, drafts, row, allowed[row])
            padding = [(tokens[row, 0], 0, -1)] * (valid.shape[1] - len(nodes))
            tokens[row], parents[row], origins[row] = zip(*nodes, *padding, strict=True)
            valid[row] = np.arange(valid.shape[1]) < len(nodes)
    return Steering(Tree(tokens, parents, valid, None, drafts.depth, drafts.width), origins, allowed)  # type: ignore[arg-type]


def _walk(
    matcher: Matcher, drafts: Tree, row: int, allowed: UInt32[np.ndarray, "N W"]
) -> list[tuple[int, int, int]]:
    """The token, the parent and the origin of each node of a row, depth first. It fills in `allowed`."""
    tokens, parents, valid = (each[row].tolist() for each in (drafts.tokens, drafts.parents, drafts.valid))
    children: dict[int, dict[int, int]] = collections.defaultdict(dict)
    for node in range(1, len(tokens)):
        if valid[node]:
            children[parents[node]].setdefault(tokens[node], node)
    nodes, widths = [(tokens[0], 0, 0)], [0] * drafts.depth

    def visit(node: int, depth: int) -> None:
        allowed[node] = own = matcher.allowed()
        if depth == drafts.depth:
            return
        drafted, forced = children[nodes[node][2]], _forced(own, matcher)
        for token in drafted if forced is None else [forced]:
            has_room = len(nodes) < len(tokens) and widths[depth] < drafts.width
            if has_room and _has(own, token) and token not in matcher.end_tokens:
                nodes.append((token, node, drafted.get(token, -1)))
                widths[depth] += 1
                matcher.advance(token)
                visit(len(nodes) - 1, depth + 1)
                matcher.go_back()

    visit(0, 0)
    return nodes


def _forced(allowed: UInt32[np.ndarray, " W"], matcher: Matcher) -> int | None:
    """The one token that can follow, unless that ends the text."""
    if np.bitwise_count(allowed).sum() != 1:
        return None
    word = int(allowed.argmax())
    token = word * WORD + int(allowed[word]).bit_length() - 1
    return None if token in matcher.end_tokens else token


def _has(allowed: UInt32[np.ndarray, " W"], token: int) -> bool:
    return 0 <= token < len(allowed) * WORD and bool(int(allowed[token // WORD]) >> token % WORD & 1)


def _no_limits(*shape: int, vocabulary: int) -> UInt32[np.ndarray, "... W"]:
    return np.full((*shape, -(-vocabulary // WORD)), _ANYTHING)
