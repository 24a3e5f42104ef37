"""The benchmarks' command line. Each prints a Markdown table."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from tts_jax import allocator, api
from tts_jax.bench import adaptation, costs, large, planner, rules, shapes, workloads
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.drafters.base import Shape
from tts_jax.options import DEFAULT_MODEL, GenerationOptions, MeshShape
from tts_jax.runtime import defaults
from tts_jax.text.prompts import read_prompts

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@app.command("decoding")
def compare_decoding(
    model: str = DEFAULT_MODEL,
    drafter: str = _DRAFTER,
    prompts: Path = OWN_PROMPTS,
    count: Annotated[int, typer.Option(min=1, help="How many of the prompts to use.")] = 6,
    temperature: Annotated[list[float], typer.Option(help="Repeats.")] = [0, 0.7],  # noqa: B006
    max_tokens: int = 128,
    lookups: Annotated[bool, typer.Option(help="Also time ngram and prompt lookup.")] = False,
) -> None:
    """Tokens per second with default settings, beside plain decoding and transformers."""
    from tts_jax.bench import decoding  # Only this benchmark needs PyTorch.

    records = read_prompts(prompts)[:count]
    _print(decoding.compare(api.load(model, drafter=drafter), records, temperature, max_tokens, lookups))


@app.command("costs")
def measure_costs(
    context: int = 1024,
    drafts: int = 3,
    draft_length: int = 5,
    stride: int = defaults.STRIDE,
    repeats: int = 5,
) -> None:
    """A plain step, a round and an update for Qwen3-8B with Qwen3-0.6B. Needs no weights."""
    shape = {"drafts": drafts, "draft_length": draft_length, "stride": stride}
    _print(costs.measure(costs.QWEN3_8B, costs.QWEN3_600M, context=context, repeats=repeats, **shape))


@app.command("adaptation")
def compare_adaptation(
    model: str = DEFAULT_MODEL,
    drafter: str = _DRAFTER,
    prompts: Path = OWN_PROMPTS,
    temperature: float = 0,
    max_tokens: int = 256,
    draft_length: int = 5,
) -> None:
    """Acceptance length, frozen and adapting, for a mismatched drafter and for a good one."""
    engine = api.load(model, drafter=drafter, drafts=1, draft_length=draft_length, int8_drafter=False)
    _print(adaptation.compare(engine, read_prompts(prompts), temperature, max_tokens))


@app.command("rules")
def compare_rules(
    model: str = DEFAULT_MODEL,
    drafter: str = _DRAFTER,
    prompts: Path = OWN_PROMPTS,
    temperature: Annotated[float, typer.Option(min=0.01)] = 0.7,
    max_tokens: int = 192,
    drafts: int = 3,
    draft_length: int = 8,
) -> None:
    """Block efficiency of each rule, on the same recorded trees."""
    engine = api.load(model, drafter=drafter, adapt="off", int8_drafter=False)
    options = GenerationOptions(temperature=temperature, max_tokens=max_tokens, seed=0)
    _print(rules.compare(engine, read_prompts(prompts), options, drafts, draft_length))


@app.command("rule-times")
def time_rules(
    vocabulary: int = 151_936, drafts: int = 3, draft_length: int = 8, top_k: int = 64, repeats: int = 50
) -> None:
    """The time of each rule alone, on random distributions. Needs no weights."""
    _print(rules.time_rules(vocabulary, drafts, draft_length, top_k, repeats))


@app.command("sweep")
def sweep_settings(
    model: str = DEFAULT_MODEL,
    drafter: str = _DRAFTER,
    prompts: Annotated[Path, typer.Option(help="Records are grouped by their field `kind`.")] = OWN_PROMPTS,
    temperature: Annotated[list[float], typer.Option(help="Repeats.")] = [0, 0.7],  # noqa: B006
    max_tokens: int = 128,
    finalist: Annotated[list[str], typer.Option(help="Such as 3x5; skips the ranking. Repeats.")] = [],  # noqa: B006
) -> None:
    """Tokens per second by default, and with the best fixed K, L and S."""
    sizes = (map(int, each.split("x")) for each in finalist)
    finalists = [Shape(drafts, length, drafts * length) for drafts, length in sizes]
    engine = api.load(model, drafter=drafter)
    _print(planner.sweep(engine, read_prompts(prompts), temperature, max_tokens, finalists=finalists))


@app.command("drafters")
def compare_drafters(
    model: str = DEFAULT_MODEL,
    drafter: str = _DRAFTER,
    prompts: Path = OWN_PROMPTS,
    count: Annotated[int, typer.Option(min=1, help="How many of the prompts to use.")] = 2,
    max_tokens: int = 256,
) -> None:
    """Default settings with a good, a mismatched and a useless drafter, beside plain decoding."""
    _print(planner.drafters(api.load(model, drafter=drafter), read_prompts(prompts)[:count], max_tokens))


@app.command("sharded")
def compile_sharded(mesh: str = "tensor=8", context: int = 32_768) -> None:
    """Compiles the whole step of Qwen3.5-122B-A10B, on virtual devices where there are no others."""
    shape = MeshShape.model_validate(mesh)
    jax.config.update("jax_num_cpu_devices", shape.size)
    _print(large.sharded_step(shapes.QWEN35_122B, shape, context))


@app.command("experts")
def time_experts(repeats: int = 30) -> None:
    """A layer of 16 experts against one of 128. Needs no weights."""
    _print(large.expert_times((16, 128), (1, 16), repeats))


@app.command("loading")
def measure_loading(model: str = DEFAULT_MODEL) -> None:
    """The time and the host's memory that loading takes."""
    _print(large.loading(model))


@app.command("int8")
def compare_int8(model: str = DEFAULT_MODEL, count: int = 8, max_tokens: int = 64) -> None:
    """How far --quantize int8 moves the target's distribution."""
    _print(large.int8_error(api.load(model, drafter="none"), read_prompts(OWN_PROMPTS)[:count], max_tokens))


@app.command("workload")
def compare_workload(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    prompts: Path = OWN_PROMPTS,
    max_tokens: int = 256,
    batch_size: Annotated[list[int], typer.Option(help="For transformers. Repeats.")] = [16, 64],  # noqa: B006
) -> None:
    """A file of prompts with default settings, beside plain decoding and batches in transformers."""
    _print(workloads.beside_transformers(api.load(model), read_prompts(prompts), max_tokens, batch_size))


@app.command("growth")
def measure_growth() -> None:
    """Time and memory for ten times the prompts, and for eight times the answer. Needs no weights."""
    _print(workloads.growth((1_000, 10_000), (4_096, 32_768)))


@app.command("chat")
def time_chat(model: str = DEFAULT_MODEL, max_tokens: int = 48) -> None:
    """How soon each of five turns starts."""
    _print(workloads.chat_turns(api.load(model), read_prompts(OWN_PROMPTS)[:5], max_tokens))


def _print(rows: Iterable[dict[str, Any]]) -> None:
    allocator.keep_freed_memory()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} host cores\n")
    for index, row in enumerate(rows):
        if index == 0:
            print("|", " | ".join(row), "|\n|" + "---|" * len(row))
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row.values())
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    app()
