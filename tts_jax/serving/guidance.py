"""Walks each row's grammar over its draft, on the host. A row with no grammar has None for a matcher."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32

from tts_jax.core.steering import WORD, Opening, Steering
from tts_jax.core.tree import NO_TOKEN, Tree
from tts_jax.text.grammar import Matcher

LONGEST_RUN = 7
"""The most forced tokens in a round that has no draft."""

SPARE_NODES = 4
"""What a draft's tree gains for forced tokens. A longer run takes a round of its own."""

_ANYTHING = np.uint32(2**WORD - 1)


class Guide:
    """The grammars of one round, whose tree has `spare` nodes beyond its draft's.

    If the drafter `reads_ahead` of the target, its draft begins after the tokens that are forced next.

    Attributes:
        runs: How many of those each row has.
    """

    def __init__(
        self, matchers: Sequence[Matcher | None], vocabulary: int, spare: int, reads_ahead: bool
    ) -> None:
        self._matchers, self._words, self.spare = matchers, -(-vocabulary // WORD), spare
        runs = [_run(each) if each else ([], [_ANYTHING]) for each in matchers]
        self.runs = np.array([len(tokens) for tokens, _ in runs])
        self._leads = np.where(self.runs <= spare, self.runs, 0) * reads_ahead
        forced = np.full((len(runs), spare * reads_ahead), NO_TOKEN, np.int32)
        allowed = np.empty((len(runs), self._words), np.uint32)
        for row, ((tokens, masks), lead) in enumerate(zip(runs, self._leads, strict=True)):
            forced[row, :lead], allowed[row] = tokens[:lead], masks[lead]
        self.opening = Opening(forced, allowed, drafts=self.runs <= SPARE_NODES)

    def steer(self, drafts: Tree | None) -> Steering:
        """Drops the tokens that a grammar refuses, and adds those that it forces. Roots are left blank."""
        zeros: Any = np.zeros((len(self._matchers), 1), np.int32)
        spare, leads = (self.spare, self._leads) if drafts else (LONGEST_RUN, zeros[:, 0])
        drafts = drafts or Tree(zeros, zeros, zeros == 0, routes=None, depth=0)
        arrays: Any = [np.pad(x, ((0, 0), (0, spare))) for x in (drafts.tokens, drafts.parents, drafts.valid)]
        tokens, parents, valid = arrays
        tree = Tree(tokens, parents, valid, None, drafts.depth + spare, drafts.width)
        origins = np.where(valid, np.arange(size := valid.shape[1], dtype=np.int32), -1)
        allowed = np.full((*valid.shape, self._words), _ANYTHING)
        for row, matcher in enumerate(self._matchers):
            if matcher:
                nodes = _walk(matcher, tree, row, int(leads[row]), allowed[row])
                tokens[row], parents[row], origins[row] = zip(
                    *nodes, *[(0, 0, -1)] * (size - len(nodes)), strict=True
                )
                valid[row] = np.arange(size) < len(nodes)
        return Steering(tree, origins, allowed)


def _run(matcher: Matcher) -> tuple[list[int], list[Any]]:
    """The tokens that are forced next, and what is allowed before and after each."""
    tokens: list[int] = []
    masks = [matcher.allowed()]
    while len(tokens) < LONGEST_RUN and (token := _forced(masks[-1], matcher)) is not None:
        matcher.advance(token)
        tokens.append(token)
        masks.append(matcher.allowed())
    matcher.go_back(len(tokens))
    return tokens, masks


def _walk(
    matcher: Matcher, drafts: Tree, row: int, lead: int, allowed: UInt32[np.ndarray, "N W"]
) -> list[tuple[int, int, int]]:
    """The token, the parent and the origin of each node of a row, depth first. It fills in `allowed`.

    The draft's root stands for the last of `lead` forced tokens.
    """
    tokens, parents, valid = (each[row].tolist() for each in (drafts.tokens, drafts.parents, drafts.valid))
    children: dict[int, dict[int, int]] = collections.defaultdict(dict)
    for node in range(1, len(tokens)):
        if valid[node]:
            children[parents[node]].setdefault(tokens[node], node)
    nodes, widths = [(0, 0, -1 if lead else 0)], [0] * drafts.depth

    def visit(node: int, depth: int) -> None:
        allowed[node] = own = matcher.allowed()
        if depth == drafts.depth:
            return
        drafted, forced = children[nodes[node][2]], _forced(own, matcher)
        for token in drafted if forced is None else [forced]:
            has_room = len(nodes) < len(tokens) and widths[depth] < drafts.width
            if has_room and _has(own, token) and token not in matcher.end_tokens:
                nodes.append((token, node, 0 if depth + 1 == lead else drafted.get(token, -1)))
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
