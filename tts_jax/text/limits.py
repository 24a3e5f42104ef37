"""The most that a record, a file and a run may hold. A prompt of a million tokens is well within it."""

from typing import Any

from tts_jax.errors import InputError

LONGEST_RECORD = 2**24
LONGEST_GRAMMAR = 2**20
DEEPEST_NESTING = 100
LARGEST_UNPACKED = 2**28
MOST_ANSWERS = 1_000_000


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


def check_unpacked(size: int, name: str) -> None:
    if size > LARGEST_UNPACKED:
        raise InputError(
            f"{name} unpacks to over the limit of {LARGEST_UNPACKED:,} bytes; "
            "split it, or save the columns that you need as JSON Lines"
        )


def check_answers(count: int, subject: str) -> None:
    if count > MOST_ANSWERS:
        raise InputError(f"{subject} would need over the limit of {MOST_ANSWERS:,} answers; split the job")
