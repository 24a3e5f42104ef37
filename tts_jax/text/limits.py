"""The most that one record may hold. A prompt of a million tokens is well within it."""

from typing import Any

from tts_jax.errors import InputError

LONGEST_RECORD = 2**24
DEEPEST_NESTING = 100


def too_long() -> InputError:
    return InputError(f"the record is over the limit of {LONGEST_RECORD:,} characters")


def too_deep() -> InputError:
    return InputError(f"the record is nested past the limit of {DEEPEST_NESTING} levels")


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        containers = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
        if not (level := [inner for container in containers for inner in container]):
            return
    raise too_deep()
