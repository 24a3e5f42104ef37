"""Runs every arm on one prompt before the next, so that a drifting machine favours none."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic

from tts_jax.api import Engine
from tts_jax.bench import phases, stand_ins
from tts_jax.bench.grid import Arm, BenchOptions
from tts_jax.bench.phases import Phases
from tts_jax.errors import InputError, naming
from tts_jax.jobs import version1
from tts_jax.jobs.named_sets import read_set
from tts_jax.jobs.prompts import Record
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.serving.answer import Result
from tts_jax.serving.request import Request
from tts_jax.serving.submission import in_order
from tts_jax.system.progress import Progress
from tts_jax.system.storage import replacing

FORMAT_VERSION = 2

ALL = "all"
"""The name of all sets of prompts together."""


class Measurement(pydantic.BaseModel):
    """One answer. In a batch, `seconds` are its share of the decoding, by its rounds."""

    arm: str
    prompts: str
    place: int
    seconds: float
    updates: int
    token_ids: list[int]
    round_sizes: list[int]


class _Stored(pydantic.BaseModel):
    """`identities` are those of the checkpoints, by name. Version 1 has none."""

    format_version: int
    digest: str
    identities: dict[str, str] = {}
    measurements: list[Measurement] = []
    phases: dict[str, Phases] = {}


class Benchmark:
    """It checks every arm and prompt before it loads weights. Each group of prompts is a run of its own."""

    def __init__(self, options: BenchOptions, arms: Sequence[Arm], progress: Progress) -> None:
        self._options, self._progress, self._path = options, progress, options.output / "measurements.json"
        self._stored = stored = self._open()
        if stored.digest and (own := [arm.name for arm in arms if arm.objects]):
            raise InputError(
                f"the code of {own[0]} may have changed since {options.output} was begun, so it cannot go on"
            )
        sets = _read_sets(options, stored.format_version)
        self.arms = arms
        opened = {name: Checkpoint.reopen(name, earlier) for name, earlier in stored.identities.items()}
        identities: dict[str, str] = {}
        self.engines: dict[str, Engine] = {}
        self._requests: dict[tuple[str, str], list[Request]] = {}
        for arm in arms:
            with naming(arm.name):
                as_begun = {"generation_config": "sampling"} if stored.format_version == 1 else {}
                engine = Engine(arm.engine.model_copy(update=as_begun), progress, opened, arm.objects)
                opened |= engine.pair.opened
                used = [each.source for each in (engine.pair.target, engine.pair.drafter) if each]
                identities |= {name: x.identity for name, x in engine.pair.opened.items() if x.source in used}
                if arm.handicap:
                    engine = _handicapped(engine, arm.handicap, progress)
                self.engines[arm.name] = engine
                for name, records in sets.items():
                    self._requests[arm.name, name] = engine.prepare(records, arm.generation)
        texts = {name: [(x.prompt, x.later_turns, x.options) for x in each] for name, each in sets.items()}
        described = [(*arm[:-1], "objects") if arm.objects else arm[:-1] for arm in arms]
        subject = pydantic.TypeAdapter(Any).dump_json((described, texts), exclude_defaults=True)
        digest = hashlib.sha256(subject).hexdigest()[:16]
        if stored.digest not in ("", digest):
            raise InputError(
                f"{options.output} was begun with other arms or prompts; resume it with the same"
            )
        if stored.identities and (new := identities.keys() - stored.identities):
            raise InputError(f"{options.output} was begun without the drafter {min(new)}, so it cannot go on")
        stored.digest, stored.identities = digest, identities

    @property
    def phases(self) -> dict[str, Phases]:
        return self._stored.phases

    @property
    def measurements(self) -> list[Measurement]:
        return self._stored.measurements

    def remaining(self) -> list[tuple[str, str, Sequence[Request]]]:
        done = {(each.arm, each.prompts, each.place) for each in self.measurements}
        groups = [
            (arm, prompts, requests[start : start + self.engines[arm].batch_size])
            for (arm, prompts), requests in self._requests.items()
            for start in range(0, len(requests), self.engines[arm].batch_size)
            if (arm, prompts, start) not in done
        ]
        return sorted(groups, key=lambda group: (group[2][0].place, group[1]))

    def run(self) -> Iterator[str]:
        """Yields the name of each arm that it has measured. Compiling and rehearsing are off the clock."""
        self._options.output.mkdir(parents=True, exist_ok=True)
        for arm, prompts, requests in self.remaining():
            running = (engine := self.engines[arm]).submit(requests)
            results = [x for x in in_order(engine.scheduler.follow(running)) if isinstance(x, Result)]
            # The other arms need the room.
            engine.forget()
            per_round = running.decode_seconds / sum(result.stats.rounds for result in results)
            for result in results:
                if result.error:
                    subject = f"{arm}, {prompts}, record {result.id}, turn {result.turn}"
                    raise InputError(f"{subject}: {result.error}")
                own: Mapping[str, Any] = {
                    "seconds": per_round * result.stats.rounds,
                    "updates": result.stats.updates,
                    "token_ids": result.token_ids,
                    "round_sizes": result.stats.round_sizes,
                }
                self.measurements.append(Measurement(arm=arm, prompts=prompts, place=result.place, **own))
            self._save()
            yield arm
        for each in self.arms if self._options.phases else ():
            if each.name != each.baseline and each.name not in self.phases:
                self._time_phases(each.name)

    def _time_phases(self, arm: str) -> None:
        engine = self.engines[arm]
        requests = next(each for (name, _), each in self._requests.items() if name == arm)
        adapted = any(each.updates for each in self.measurements if each.arm == arm)
        with self._progress(f"Timing the phases of {arm}"):
            self.phases[arm] = phases.measure(engine, requests[: engine.batch_size], adapted)
        self._save()

    def _save(self) -> None:
        with replacing(self._path) as file:
            file.write(self._stored.model_dump_json().encode())

    def _open(self) -> _Stored:
        output = self._options.output
        if os.path.lexists(output) and not self._options.resume:
            raise InputError(f"{output} exists already; add --resume or choose another name")
        if not self._path.exists():
            if output.exists() and any(path.suffix != ".partial" for path in output.iterdir()):
                raise InputError(f"{output} was not written by bench, so it cannot be resumed")
            return _Stored(format_version=FORMAT_VERSION, digest="")
        try:
            stored = _Stored.model_validate(json.loads(self._path.read_bytes()))
        except ValueError:
            raise InputError(f"{self._path} is damaged") from None
        if stored.format_version > FORMAT_VERSION:
            raise InputError(f"{output} has format {stored.format_version}; upgrade tts-jax to resume it")
        return stored


def _read_sets(options: BenchOptions, version: int) -> dict[str, list[Record]]:
    read = version1.reader(version)
    sets = {path.stem: read(path, options.prompt_field) for path in options.prompts}
    sets |= {name: read_set(name, options.first + options.count) for name in options.dataset}
    if len(sets) < len(options.prompts) + len(options.dataset) or (ALL in sets and len(sets) > 1):
        raise InputError(f"each set of prompts needs a name of its own, other than {ALL!r}")
    if short := [name for name, records in sets.items() if len(records) <= options.first]:
        raise InputError(f"{short[0]} has no more than the {options.first} prompts that are skipped")
    sets = {name: records[options.first :][: options.count] for name, records in sets.items()}
    return {name: version1.marked(records) for name, records in sets.items()} if version == 1 else sets


def _handicapped(engine: Engine, handicap: str, progress: Progress) -> Engine:
    if engine.pair.drafter is None or engine.drafter_name == "mtp":
        raise InputError("a handicap needs a drafter with a checkpoint of its own")
    name = f"{engine.drafter_name}, {handicap}"
    stand_in = {name: stand_ins.HANDICAPS[handicap](engine.drafter_name)}
    options = engine.options.model_copy(update={"drafter": name})
    return Engine(options, progress, stand_in | engine.pair.opened, engine.pair.objects)
