"""The sizes of cache. Each is compiled apart, so there are few."""

from collections.abc import Callable

SMALLEST = 256
_USUAL = 8192

# The long ones have an eighth to spare, so that a prompt fits beside a cap that is a power of two.
SIZES = (*(2**power for power in range(8, 15)), *(9 * 2**power for power in range(12, 28)))


def holding(tokens: int) -> int:
    return next(size for size in SIZES if size >= tokens)


def for_batch(rows: int, longest: int, context: int, fits: Callable[[int, int], bool]) -> int:
    """The usual size wherever it is enough and `fits`, so that other prompts and caps compile nothing."""
    usual = holding(min(context, _USUAL))
    return usual if longest <= usual and fits(rows, usual) else holding(longest)
