"""The usual benchmarks by name, streamed from the Hub through `datasets`."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tts_jax.errors import InputError, reading
from tts_jax.jobs.prompts import Record

_Row = Mapping[str, Any]

# The library would wait for ever on a Hub that accepts a connection and says nothing.
_SECONDS_TO_OPEN = 120


class _Set(NamedTuple):
    """Where a set is, and how a row is asked.

    Attributes:
        ask: Gives a prompt, a list of turns, or nothing for a row that is left out.
        gold: The column that is kept as `reference`.
        configs: Their rows are taken in turn.
        files: For a repository whose loading script `datasets` refuses to run.
    """

    path: str
    split: str
    ask: Callable[[_Row], Any]
    gold: str | None = None
    configs: tuple[str | None, ...] = (None,)
    files: str | None = None
    raw: bool = False


def _reasoned(*parts: str | None) -> str:
    problem = "\n".join(filter(None, parts))
    return f"{problem}\nPlease reason step by step, and put your final answer within \\boxed{{}}."


def _maths(row: _Row) -> str:
    return _reasoned(row["problem"])


def _olympiad(row: _Row) -> str:
    return _reasoned(row.get("context"), row["question"])


def _multiple_choice(row: _Row) -> str:
    choices = [row["Correct Answer"], *(row[f"Incorrect Answer {n}"] for n in (1, 2, 3))]
    random.Random(row["Question"]).shuffle(choices)
    return _reasoned(row["Question"], *(f"{x}) {y.strip()}" for x, y in zip("ABCD", choices, strict=True)))


def _program(problem: str, code: str) -> str:
    parts = ("Solve this in Python, so that its tests pass.", problem, code and f"```python\n{code}\n```")
    return "\n\n".join(filter(None, parts))


def _contest(row: _Row) -> str:
    return _program(row["question_content"], row["starter_code"])


def _first_half(row: _Row) -> str:
    words = row["text"].split()
    return " ".join(words[: len(words) // 2])


_MATH500 = _Set("HuggingFaceH4/MATH-500", "test", _maths, "answer")
_OLYMPIAD = _Set("Hothan/OlympiadBench", "train", _olympiad, "final_answer")
_CONTESTS = _Set(
    "json", "train", _contest, files="hf://datasets/livecodebench/code_generation_lite/test*.jsonl"
)
_LANGUAGES = ("en", "bn", "de", "es", "fr", "ja", "ru", "sw", "te", "th", "zh")

SETS = {
    "aime24": _Set("HuggingFaceH4/aime_2024", "train", _maths, "answer"),
    "aime25": _Set("MathArena/aime_2025", "train", _maths, "answer"),
    "alpaca": _Set("tatsu-lab/alpaca", "train", lambda x: f"{x['instruction']}\n\n{x['input']}".strip()),
    "gpqa": _Set("Idavidrein/gpqa", "train", _multiple_choice, "Correct Answer", ("gpqa_diamond",)),
    "gsm8k": _Set("openai/gsm8k", "test", lambda x: _reasoned(x["question"]), "answer", ("main",)),
    "humaneval": _Set("openai/openai_humaneval", "test", lambda x: _program("", x["prompt"])),
    "livecodebench": _CONTESTS,
    "livecodebench-hard": _CONTESTS._replace(ask=lambda x: x["difficulty"] == "hard" and _contest(x)),
    "lm1b": _Set("dvruette/lm1b", "test", _first_half, raw=True),
    "math500": _MATH500,
    "math500-level5": _MATH500._replace(ask=lambda x: x["level"] == 5 and _maths(x)),
    "mbpp": _Set("google-research-datasets/mbpp", "test", lambda x: x["prompt"], configs=("sanitized",)),
    "mgsm": _Set("juletxara/mgsm", "test", lambda x: x["question"], "answer_number", _LANGUAGES),
    "mt-bench": _Set("HuggingFaceH4/mt_bench_prompts", "train", lambda x: x["prompt"]),
    "olympiad-maths": _OLYMPIAD._replace(configs=("OE_TO_maths_en_COMP",)),
    "olympiad-physics": _OLYMPIAD._replace(configs=("OE_TO_physics_en_COMP",)),
    "theoremqa": _Set(
        "TIGER-Lab/TheoremQA", "test", lambda x: x["Picture"] is None and _reasoned(x["Question"]), "Answer"
    ),
}


def known(name: str) -> str:
    if name not in SETS:
        raise InputError(f"there is no dataset {name!r}; choose from {', '.join(SETS)}")
    return name


def read_set(name: str, limit: int | None = None) -> list[Record]:
    """Its first `limit` records, or all. An id is the name and the row's number."""
    chosen = SETS[known(name)]
    with reading(f"the dataset {name} from {chosen.files or chosen.path}"):
        try:
            return list(itertools.islice(_records(name, chosen), limit))
        except ModuleNotFoundError as error:
            raise InputError(f"the dataset {name} needs {error.name}; install tts-jax[datasets]") from None


def _records(name: str, chosen: _Set) -> Iterator[Record]:
    import datasets

    from tts_jax.loading.hub import within

    where = {"data_files": chosen.files, "split": chosen.split, "streaming": True}
    streams = [
        within(_SECONDS_TO_OPEN, functools.partial(datasets.load_dataset, chosen.path, config, **where))
        for config in chosen.configs
    ]
    for number, row in enumerate(itertools.chain.from_iterable(zip(*streams, strict=True))):
        if asked := chosen.ask(row):
            prompt, *later = [asked] if isinstance(asked, str) else asked
            fields = {"reference": row[chosen.gold]} if chosen.gold else {}
            options = {"raw": True} if chosen.raw else {}
            yield Record(prompt, f"{name}/{number}", options, fields, f"{name}, row {number}", tuple(later))
