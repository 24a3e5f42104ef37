"""The sizes of cache. Each is compiled apart, so there are few."""

SMALLEST = 256

# The long ones have an eighth to spare, so that a prompt fits beside a cap that is a power of two.
SIZES = (*(2**power for power in range(8, 15)), *(9 * 2**power for power in range(12, 28)))


def holding(tokens: float) -> int:
    return next(size for size in SIZES if size >= tokens)
