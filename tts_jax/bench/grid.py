"""A benchmark's run file: the options of `generate`, and the arms that vary them."""

import itertools
import pkgutil
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import Field

from tts_jax.errors import InputError, naming, validated
from tts_jax.jobs import named_sets
from tts_jax.options import EngineOptions, GenerationOptions, Options

if TYPE_CHECKING:
    from tts_jax.loading.objects import Objects

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
PLAIN = "plain"

_DEFAULTS = {"seed": 0, "max_tokens": 128, "batch_size": 1}
_DEFAULT_ARMS = ({"name": "default"}, {"name": "ngram", "drafter": "ngram"})
_NOT_GRIDS = ("stop", "drafter_taps", "tools")
_OF_THE_TARGET = {"model", "chat_template", "generation_config", "dtype", "quantize", "mesh", "batch_size"}
_MAY_BE_OBJECTS = ("drafter", "verify")
# No part begins with an underscore, since importing a `__main__` runs a program.
_IMPORT_NAME = re.compile(r"[A-Za-z]\w*(\.[A-Za-z]\w*)*:[A-Za-z]\w*")


class BenchOptions(Options, frozen=True):
    """`first` and `count` choose the same stretch of each set of prompts."""

    prompts: tuple[Path, ...] = ()
    dataset: tuple[str, ...] = ()
    prompt_field: str | None = None
    first: int = Field(default=0, ge=0)
    count: int = Field(default=6, ge=1)
    output: Path = Path("bench-results")
    resume: bool = False
    phases: bool = True
    arms: tuple[dict[str, Any], ...] = Field(default=_DEFAULT_ARMS, min_length=1)


KEYS = {*BenchOptions.model_fields, *EngineOptions.model_fields, *GenerationOptions.model_fields}


class Arm(NamedTuple):
    """`baseline` names the plain arm with the same target and the same settings of generation.

    `objects` hold a drafter or a rule of the caller's.
    """

    name: str
    engine: EngineOptions
    generation: GenerationOptions
    baseline: str
    handicap: str | None = None
    objects: "Objects | None" = None


def expand(given: Mapping[str, Any]) -> tuple[BenchOptions, list[Arm]]:
    """A list in place of a value makes one arm of each. Plain decoding joins every setting of generation."""
    own = {key: given[key] for key in given.keys() & BenchOptions.model_fields.keys()}
    own |= {key: [own[key]] for key in ("prompts", "dataset") if isinstance(own.get(key), str | Path)}
    bench, shared = validated(BenchOptions, own), {key: x for key, x in given.items() if key not in own}
    for name in bench.dataset:
        named_sets.known(name)
    if not (bench.prompts or bench.dataset):
        bench = bench.model_copy(update={"prompts": (OWN_PROMPTS,)})

    arms: dict[str, Arm] = {}
    baselines: dict[tuple[EngineOptions, GenerationOptions], str] = {}
    for place, table in enumerate(bench.arms, start=1):
        table = {key.replace("-", "_"): value for key, value in table.items()}
        title = str(table.pop("name", f"arm {place}"))
        for chosen, values in _combinations(_DEFAULTS | shared | table):
            with naming(name := _label(title, chosen)):
                if (handicap := values.pop("handicap", None)) not in (None, "pruned", "random"):
                    raise InputError(f"handicap cannot be {handicap!r}; it is pruned or random")
                objects, values = _take_objects(values)
                if objects and handicap and objects.has_drafter:
                    raise InputError("a handicap needs a drafter that is loaded by name")
                engine, generation = _split(values)
                kept = engine.model_dump(include=_OF_THE_TARGET)
                plain = (EngineOptions(**kept, drafter="none", verify=_plain_rule(engine)), generation)
                if plain not in baselines:
                    baselines[plain] = label = _plain_name(chosen, name, arms)
                    arms[label] = Arm(label, *plain, label)
                if name in arms:
                    raise InputError("two arms have this name")
                arms[name] = Arm(name, engine, generation, baselines[plain], handicap, objects)
    return bench, list(arms.values())


def _combinations(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    axes = {key: each for key, each in values.items() if isinstance(each, list) and key not in _NOT_GRIDS}
    if empty := [key for key, each in axes.items() if not each]:
        raise InputError(f"the list for {empty[0]} is empty")
    for point in itertools.product(*axes.values()):
        chosen = dict(zip(axes, point, strict=True))
        yield chosen, values | chosen


def _take_objects(values: dict[str, Any]) -> tuple["Objects | None", dict[str, Any]]:
    given = {key: _imported(values[key]) for key in _MAY_BE_OBJECTS if key in values}
    if all(isinstance(each, str | Path) for each in given.values()):
        return None, values
    from tts_jax.loading.objects import Objects  # Only now, so that a bad run file is refused without JAX.

    objects, names = Objects().taking(given)
    return objects if objects.are_given else None, values | names


def _imported(value: Any) -> Any:
    """The object that a name such as `my_module:rule` stands for. A folder of that name comes first."""
    if not (isinstance(value, str) and _IMPORT_NAME.fullmatch(value)) or Path(value).exists():
        return value
    try:
        return pkgutil.resolve_name(value)
    except Exception as error:  # A module is a program, and may raise anything.
        hint = "; is its folder in PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(f"cannot import {value}: {error!r:.400}{hint}") from error


def _split(values: Mapping[str, Any]) -> tuple[EngineOptions, GenerationOptions]:
    engine = {key: x for key, x in values.items() if key in EngineOptions.model_fields}
    others = {key: x for key, x in values.items() if key not in engine}
    return validated(EngineOptions, engine), validated(GenerationOptions, others)


def _plain_rule(engine: EngineOptions) -> Any:
    """Under `coupled`, plain decoding writes the same text too."""
    return "coupled" if engine.verify == "coupled" else "spectr-gbv"


def _plain_name(chosen: Mapping[str, Any], partner: str, taken: Mapping[str, Arm]) -> str:
    name = _label(PLAIN, {key: x for key, x in chosen.items() if key in GenerationOptions.model_fields})
    return _label(PLAIN, {"for": partner}) if name in taken else name


def _label(title: str, chosen: Mapping[str, Any]) -> str:
    return ", ".join([title, *(f"{key.replace('_', ' ')} {_shown(key, x)}" for key, x in chosen.items())])


def _shown(key: str, value: Any) -> Any:
    if key not in _MAY_BE_OBJECTS or isinstance(value, str | Path):
        return value
    from tts_jax.loading.objects import name_of

    # The fields of a small dataclass tell it from others of its class.
    return text if re.fullmatch(r"\w+\(.{1,60}\)", text := repr(value)) else name_of(value)
