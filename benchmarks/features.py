"""Each feature beside its peer or its bound, on random models with a real vocabulary and few layers."""

import functools
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from jax.experimental.compilation_cache import compilation_cache

import tts_jax
from benchmarks import peer, processes, rounds, shapes, tables
from benchmarks.tables import Rows
from tts_jax import Engine
from tts_jax.bench import stand_ins
from tts_jax.bench.timing import median_seconds, timed
from tts_jax.distill.students import student_config
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.options import DistillOptions
from tts_jax.verify import RULES

_PARTS = ["families", "drafters", "rules", "interfaces", "compilation", "files"]
_TOKENS, _SHORT, _ROWS = 24, 10, 16
_ASKED: dict[str, Any] = {"temperature": 0.7, "max_tokens": _TOKENS, "seed": 0, "ignore_eos": True}
_FIRST_TOKEN: dict[str, Any] = {"raw": True, "max_tokens": 1}
_PEER_STEPS, _TRIAL = 6, 256
_FIXED: dict[str, Any] = {"drafts": 1, "draft_length": 7, "adapt": "off"}
_KINDS = ("model", "pard", "dflash", "eagle3")


def measure(
    part: Annotated[list[str], typer.Option(help="Repeats.")] = _PARTS,
    length: Annotated[int, typer.Option(min=1, max=32_768, help="Of the long prompt.")] = 8000,
    family: Annotated[list[str], typer.Option(help="Repeats.")] = [*shapes.FOR_FAMILIES],
) -> Rows:
    """Each family, drafter, rule and interface, beside its peer or its bound. Needs no weights."""
    tables.require_known("part", part, _PARTS)
    tables.require_known("family", family, shapes.FOR_FAMILIES)
    for each in part:
        configs = {name: shapes.FOR_FAMILIES[name] for name in family}
        yield from table(configs if each == "families" else shapes.FOR_FEATURES, length, [each])


class Features:
    """`configs` has a model for each family. All other parts use the first. `long` is a prompt's length."""

    def __init__(self, folder: Path, configs: Mapping[str, dict[str, Any]], long: int) -> None:
        self._folder, self._configs, self._long = folder, configs, long
        self._config = next(iter(configs.values()))

    def families(self) -> Rows:
        """transformers has bfloat16 or float32 for each case, whichever is faster on this machine."""
        for name, config in self._configs.items():
            ours = self._own_seconds(self._random(name, config, drafter="none"))
            theirs = self._peer_seconds(peer.Peer.random(config))
            cases = ("a step of 1", f"a step of {_ROWS}", *(f"a prompt of {x}" for x in (_SHORT, self._long)))
            for case, seconds, its_seconds in zip(cases, ours, theirs, strict=True):
                yield _row(f"{name}: {case}", seconds, "transformers", its_seconds)

    def drafters(self) -> Rows:
        engines = {kind: self._drafted(kind) for kind in ("ngram", *_KINDS)}
        for name, config in self._configs.items():
            if config.get("mtp_num_hidden_layers"):
                engines["mtp"] = self._random(name, config, drafter="mtp", **_FIXED)
        for kind, engine in engines.items():
            ours, plain = _round(engine), _round(engine.replace(drafter="none"))
            yield _row(f"{kind}: a round of 1 × 7", ours, "a plain step", plain)

    def rules(self) -> Rows:
        engine = self._drafted("model").replace(drafts=2, draft_length=4)
        shortlisted = _round(engine, top_k=20)
        for rule in RULES:
            drafts = {"drafts": 1, "draft_length": 8} if rule == "gbv" else {}
            ours = _round(engine.replace(verify=rule, **drafts))
            yield _row(f"{rule}: a round of 8 nodes", ours, "the default, with top-k", shortlisted)
        yield _row("top-p alone: that round", _round(engine, top_p=0.9), "no filter", _round(engine))

    def interfaces(self) -> Rows:
        """Whole calls, with the prompt's prefill."""
        engine, (prompt,) = self._drafted("ngram"), stand_ins.prompts([_SHORT])
        sampling = tts_jax.Sampling(temperature=_ASKED["temperature"])
        inputs = (jax.random.key(0), np.arange(_SHORT)[None], np.array([_SHORT]), sampling)
        pure = functools.partial(tts_jax.rollout, engine.decoder, engine.weights, *inputs, max_tokens=_TOKENS)
        bound = median_seconds(pure)
        calls: dict[str, Callable[[], object]] = {
            "generate": lambda: engine.generate(prompt.prompt, **_ASKED).text,
            "stream": lambda: [*engine.stream(prompt.prompt, **_ASKED)],
            "chat": lambda: engine.chat(**_ASKED).send(str(prompt.prompt)).text,
        }
        for name, call in calls.items():
            yield _row(f"{name}: {_TOKENS} tokens", median_seconds(call), "rollout", bound)

        flags = [f"--{name.replace('_', '-')}={value}" for name, value in _FIXED.items()]
        command = processes.generate("a", "--model", self._target, "--max-tokens", _TOKENS, "--json", *flags)
        stats = json.loads(processes.run(command).output)
        yield _row(
            "the command: a round", stats["decode_seconds"] / stats["rounds"], "Python", _round(engine)
        )

    def compilation(self) -> Rows:
        """Of all that a first answer needs, with nothing cached."""
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()

        def seconds(layers: int) -> float:
            config = self._config | {"num_hidden_layers": layers}
            engine = self._random(f"{layers} layers", config, drafter="ngram", **_FIXED)
            return engine.generate("a", max_tokens=1).stats.compile_seconds

        yield _row("compiling 48 layers", seconds(48), "four times 12 layers", 4 * seconds(12))
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()

    def files(self) -> Rows:
        engine = self._drafted("model", adapt="on")
        engine.generate("a", **_ASKED)
        engine.save_adapter(adapter := self._folder / "adapter")
        drafter, names = engine.drafter_name, (self._folder / f"copy {n}" for n in range(99))
        tasks: dict[str, tuple[Callable[[], object], str | Path]] = {
            "load": (lambda: tts_jax.load(self._target).weights, self._target),
            "save_adapter": (lambda: engine.save_adapter(next(names)), adapter),
            "export": (lambda: tts_jax.export(drafter, adapter, next(names)), drafter),
        }
        for name, (task, folder) in tasks.items():
            copying = timed(shutil.copytree, folder, next(names))[1]
            yield _row(name, median_seconds(task, repeats=1), "copying the files", copying)

    def _own_seconds(self, engine: Engine) -> list[float]:
        def read(length: int) -> object:
            # With a seed, it finds no prefix of an earlier call.
            return engine.generate(stand_ins.prompts([length])[0].prompt, **_ASKED | _FIRST_TOKEN)

        steps = [rounds.seconds_each(engine, [_SHORT] * rows, raw=True, **_ASKED) for rows in (1, _ROWS)]
        return [*steps, median_seconds(read, _SHORT, repeats=3), timed(read, self._long)[1]]

    def _peer_seconds(self, other: peer.Peer) -> list[float]:
        def step(rows: int) -> float:
            tokens, seconds = other.decode("plain", [1] * _SHORT, 0.7, _PEER_STEPS, seed=0, rows=rows)
            return rows * seconds / tokens

        def read(length: int) -> object:
            prompt = list(str(stand_ins.prompts([length])[0].prompt).encode())
            return other.decode("plain", prompt, 0.7, 1, seed=0)

        trials = {}
        for dtype in ("bfloat16", "float32"):
            other.convert(dtype)
            short = median_seconds(read, _SHORT, repeats=3)
            trials[dtype] = [step(1), step(_ROWS), short, timed(read, min(self._long, _TRIAL))[1]]
        other.convert(min(trials, key=lambda dtype: trials[dtype][-1]))
        return [*np.min([*trials.values()], axis=0)[:-1].tolist(), timed(read, self._long)[1]]

    @functools.cached_property
    def _target(self) -> str:
        return stand_ins.write_random(self._folder / "target", self._config)

    def _random(self, name: str, config: dict[str, Any], **options: Any) -> Engine:
        return stand_ins.random_engine(self._folder / name, {"model": config}, **options)

    def _drafted(self, kind: str, **options: Any) -> Engine:
        """With a drafter of the size that `distill` makes by default."""
        drafter = kind if kind == "ngram" else str(self._folder / kind)
        if kind != "ngram" and not Path(drafter).exists():
            wanted = DistillOptions.model_validate({"kind": kind, "output": drafter})
            target = Checkpoint(self._target)
            stand_ins.write_random(Path(drafter), student_config(wanted, target, target, mask=0))
        return tts_jax.load(self._target, drafter=drafter, **_FIXED | options)


def table(configs: Mapping[str, dict[str, Any]], long: int, parts: Sequence[str]) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        features = Features(Path(folder), configs, long)
        for part in parts:
            yield from getattr(features, part)()


def _round(engine: Engine, **sampling: float) -> float:
    return rounds.seconds_each(engine, [_SHORT], raw=True, **_ASKED | sampling)


def _row(feature: str, seconds: float, other: str, its_seconds: float) -> dict[str, Any]:
    figures = {"ms": 1e3 * seconds, "beside": other, "its ms": 1e3 * its_seconds}
    return {"feature": feature, **figures, "ratio": seconds / its_seconds}


if __name__ == "__main__":
    tables.run(measure)
