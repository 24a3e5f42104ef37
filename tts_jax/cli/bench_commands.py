"""`tts-jax bench`, and the narrower benchmarks under it, which each print a Markdown table."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tts_jax import allocator
from tts_jax.bench import shapes
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.cli import flags
from tts_jax.cli.terminal import inert, reporting_errors
from tts_jax.errors import InputError, validated
from tts_jax.options import DEFAULT_MODEL, GenerationOptions, MeshShape
from tts_jax.text.prompts import read_prompts

app = typer.Typer()

_Count = Annotated[int, typer.Option(min=1, help="How many of the prompts to use.")]
_Positive = Annotated[int, typer.Option(min=1)]
_PARTS = ["families", "drafters", "rules", "interfaces", "compilation", "distillation", "files"]


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    config: flags.Config = None,
    prompts: Annotated[list[Path] | None, flags.io("A file of prompts. Repeats.", default="our own")] = None,
    dataset: Annotated[list[str] | None, flags.io("A named set, such as gsm8k. Repeats.")] = None,
    prompt_field: flags.PromptField = None,
    count: Annotated[int | None, flags.io("How many of each set to use.", default="6")] = None,
    output: Annotated[Path | None, flags.io("A new folder.", default="bench-results")] = None,
    resume: Annotated[bool | None, flags.io("Go on with --output, if it exists.")] = None,
    phases: Annotated[bool | None, flags.io("Time the parts of a round too.", default="on")] = None,
    model: flags.Model = None,
    drafter: flags.Drafter = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    mesh: flags.Mesh = None,
    batch_size: Annotated[int | None, flags.models("Prompts decoded at once.", default="1")] = None,
    temperature: flags.Temperature = None,
    seed: Annotated[int | None, flags.sampling("Repeats a run.", default="0")] = None,
    max_tokens: Annotated[int | None, flags.sampling("The longest answer.", default="128")] = None,
) -> None:
    """Time a grid of settings beside plain decoding, and write a report."""
    given = flags.given(context)
    with reporting_errors():
        if context.invoked_subcommand is None:
            from tts_jax.cli import bench as command

            command.run(given)
        elif given:
            raise InputError(f"options for {context.invoked_subcommand} go after its name")


@app.command()
def decoding(
    model: str = DEFAULT_MODEL,
    drafter: str = "auto",
    quantize: Annotated[str | None, typer.Option(help="int8; transformers is then left out.")] = None,
    prompts: Path = OWN_PROMPTS,
    count: _Count = 6,
    temperature: Annotated[list[float], typer.Option(help="Repeats.")] = [0, 0.7],
    max_tokens: _Positive = 128,
    peer_dtype: Annotated[list[str], typer.Option(help="Repeats.")] = ["bfloat16", "float32"],
    lookups: Annotated[bool, typer.Option(help="Also time ngram and prompt lookup.")] = False,
    llama_cpp: Annotated[Path, typer.Option(help="That program of llama.cpp.")] = Path(
        "llama-speculative-simple"
    ),
    llama_arm: Annotated[list[str], typer.Option(help="Its arguments for one arm. Repeats.")] = [],
) -> None:
    """Tokens per second by default, beside transformers and llama.cpp."""
    with _table(needs_torch=True) as show:
        from tts_jax import api
        from tts_jax.bench.decoding import compare
        from tts_jax.bench.llama_cpp import LlamaCpp

        records, programs = read_prompts(prompts)[:count], [LlamaCpp(llama_cpp, each) for each in llama_arm]
        engine, dtypes = api.load(model, drafter=drafter, quantize=quantize), [] if quantize else peer_dtype
        show(compare(engine, records, temperature, max_tokens, dtypes, lookups, programs))


@app.command()
def start(model: str = DEFAULT_MODEL, length: _Positive = 1000) -> None:
    """The wait for --help, for a first token and for a long prompt, beside transformers."""
    with _table(needs_torch=True) as show:
        from tts_jax import api
        from tts_jax.bench import starting

        show(starting.commands(model))
        show(starting.prefill(api.load(model), length))


@app.command()
def workload(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    prompts: Path = OWN_PROMPTS,
    max_tokens: _Positive = 256,
    batch_size: Annotated[list[int], typer.Option(min=1, help="For transformers. Repeats.")] = [16, 32, 64],
) -> None:
    """A file of prompts by default, beside plain decoding and batches in transformers."""
    with _table(needs_torch=True) as show:
        from tts_jax import api
        from tts_jax.bench import workloads

        show(workloads.beside_transformers(api.load(model), read_prompts(prompts), max_tokens, batch_size))


@app.command()
def costs(
    model: Annotated[list[str], typer.Option(help="Whose shapes. Repeats.")] = [*shapes.FOR_COSTS],
    context: Annotated[list[int], typer.Option(min=256, help="Repeats.")] = [1024, 8192, 32_768],
    batch_size: Annotated[list[int], typer.Option(min=2, help="Repeats.")] = [8, 32],
    peer: Annotated[bool, typer.Option(help="Also time transformers.")] = False,
) -> None:
    """What a round costs on an accelerator, at the shapes of real models. Needs no weights."""
    # JAX would leave no room for PyTorch, or for the largest of these models.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    with _table(needs_torch=peer) as show:
        if unknown := set(model) - shapes.FOR_COSTS.keys():
            raise InputError(f"no shapes for {min(unknown)}; choose from {', '.join(shapes.FOR_COSTS)}")
        from tts_jax.bench.costs import table

        show(table({name: shapes.FOR_COSTS[name] for name in model}, context, batch_size, peer))


@app.command()
def features(
    part: Annotated[list[str], typer.Option(help="Repeats.")] = _PARTS,
    length: Annotated[int, typer.Option(min=1, max=32_768, help="Of the long prompt.")] = 8000,
) -> None:
    """Each family, drafter, rule and interface, beside its peer or its bound. Needs no weights."""
    with _table(needs_torch=True) as show:
        if unknown := set(part) - set(_PARTS):
            raise InputError(f"no part {min(unknown)}; choose from {', '.join(_PARTS)}")
        from tts_jax.bench.features import table

        show(table(shapes.FOR_FEATURES, length, part))


@app.command()
def rules(
    model: str = DEFAULT_MODEL,
    drafter: str = "auto",
    prompts: Path = OWN_PROMPTS,
    temperature: Annotated[float, typer.Option(min=0.01)] = 0.7,
    max_tokens: _Positive = 192,
    drafts: _Positive = 3,
    draft_length: _Positive = 8,
) -> None:
    """Block efficiency of each rule, on the same recorded trees."""
    with _table() as show:
        from tts_jax import api
        from tts_jax.bench.rules import compare

        engine = api.load(model, drafter=drafter, adapt="off", int8_drafter=False)
        options = GenerationOptions(temperature=temperature, max_tokens=max_tokens, seed=0)
        show(compare(engine, read_prompts(prompts), options, drafts, draft_length))


@app.command()
def rule_times(
    vocabulary: _Positive = 151_936, drafts: _Positive = 3, draft_length: _Positive = 8, top_k: _Positive = 64
) -> None:
    """The time of each rule alone, on random distributions. Needs no weights."""
    with _table() as show:
        from tts_jax.bench.rules import time_rules

        show(time_rules(vocabulary, drafts, draft_length, top_k, repeats=50))


@app.command()
def rank(
    model: str = DEFAULT_MODEL,
    drafter: str = "auto",
    prompts: Annotated[Path, typer.Option(help="Records are grouped by their field `kind`.")] = OWN_PROMPTS,
    max_tokens: _Positive = 128,
) -> None:
    """The speed of each fixed K and L, forecast from recorded acceptance and measured costs."""
    with _table() as show:
        from tts_jax import api
        from tts_jax.bench import ranking

        show(ranking.rank(api.load(model, drafter=drafter), read_prompts(prompts), max_tokens))


@app.command()
def sharded(mesh: str = "tensor=8", context: _Positive = 32_768) -> None:
    """Compiles the whole step of Qwen3.5-122B-A10B, on virtual devices where there are no others."""
    with _table() as show:
        import jax

        from tts_jax.bench import large

        shape = validated(MeshShape, mesh)
        jax.config.update("jax_num_cpu_devices", shape.size)
        show(large.sharded_step(shapes.QWEN35_122B, shape, context))


@app.command()
def experts() -> None:
    """A layer of 16 experts against one of 128. Needs no weights."""
    with _table() as show:
        from tts_jax.bench import large

        show(large.expert_times((16, 128), (1, 16), repeats=30))


@app.command()
def loading(model: str = DEFAULT_MODEL) -> None:
    """The time and the host's memory that loading takes."""
    with _table() as show:
        from tts_jax.bench import large

        show(large.loading(model))


@app.command()
def int8(model: str = DEFAULT_MODEL, count: _Count = 8, max_tokens: _Positive = 64) -> None:
    """How far --quantize int8 moves the target's distribution."""
    with _table() as show:
        from tts_jax import api
        from tts_jax.bench import large

        show(large.int8_error(api.load(model, drafter="none"), read_prompts(OWN_PROMPTS)[:count], max_tokens))


@app.command()
def growth() -> None:
    """Time and memory for ten times the prompts, and for eight times the answer. Needs no weights."""
    with _table() as show:
        from tts_jax.bench import workloads

        show(workloads.growth((1_000, 10_000), (4_096, 32_768)))


@app.command()
def chat(model: str = DEFAULT_MODEL, max_tokens: _Positive = 48) -> None:
    """How soon each of five turns starts."""
    with _table() as show:
        from tts_jax import api
        from tts_jax.bench import workloads

        show(workloads.chat_turns(api.load(model), read_prompts(OWN_PROMPTS)[:5], max_tokens))


@contextlib.contextmanager
def _table(needs_torch: bool = False) -> Iterator[Callable[[Iterable[dict[str, Any]]], None]]:
    with reporting_errors():
        if needs_torch and not importlib.util.find_spec("torch"):
            raise InputError("timing transformers needs PyTorch; install tts-jax[bench]")
        allocator.keep_freed_memory()
        yield _print_rows
        from tts_jax.bench import report

        print("\n" + ", ".join(f"{name} {value}" for name, value in report.machine().items()))


def _print_rows(rows: Iterable[dict[str, Any]]) -> None:
    for index, row in enumerate(rows):
        if index == 0:
            print("\n|", " | ".join(row), "|\n|" + "---|" * len(row))
        cells = (f"{cell:.2f}" if isinstance(cell, float) else inert(str(cell)) for cell in row.values())
        print("|", " | ".join(cells), "|", flush=True)
