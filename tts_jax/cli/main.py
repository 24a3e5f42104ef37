"""The commands. Nothing here imports JAX."""

import gc
import time
from pathlib import Path
from typing import Annotated

import typer

from tts_jax import __version__
from tts_jax.cli import allocator, flags
from tts_jax.cli.run_file import resolve_distill
from tts_jax.cli.terminal import Terminal, note, quieten_libraries, reporting_errors
from tts_jax.options import DEFAULT_MODEL

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tts-jax {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Faster generation from large language models, with the same output."""
    quieten_libraries()
    allocator.use_the_whole_gpu()
    # Importing and tracing make many lasting objects, which Python would search again and again.
    gc.set_threshold(100_000)


@app.command()
def generate(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="The prompt, or - for standard input.")] = None,
    prompts: Annotated[
        Path | None, flags.io("JSON, JSON Lines, CSV, TSV, Excel, Parquet or text; - is standard input.")
    ] = None,
    dataset: Annotated[str | None, flags.io("A named set, such as gsm8k.")] = None,
    prompt_field: flags.PromptField = None,
    config: flags.Config = None,
    raw: Annotated[bool | None, flags.io("Skip the chat template.", "--raw/--no-raw")] = None,
    system: flags.System = None,
    thinking: flags.Thinking = None,
    json: flags.Json = None,
    output: Annotated[Path | None, flags.io("Write JSON lines to a new file.")] = None,
    resume: Annotated[bool | None, flags.io("Go on with --output, if it exists.")] = None,
    logprobs: flags.Logprobs = None,
    model: flags.Model = None,
    drafter: flags.Drafter = None,
    generation_config: flags.GenerationConfig = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    int8_drafter: flags.Int8Drafter = None,
    mesh: flags.Mesh = None,
    batch_size: flags.BatchSize = None,
    samples: Annotated[int | None, flags.sampling("Answers per prompt.", default="1")] = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    seed: flags.Seed = None,
    max_tokens: flags.MaxTokens = None,
    stop: flags.Stop = None,
    ignore_eos: flags.IgnoreEos = None,
    verify: flags.Verify = None,
    drafts: flags.Drafts = None,
    draft_length: flags.DraftLength = None,
    stride: flags.Stride = None,
    adapt: flags.Adapt = None,
    adapt_scope: flags.AdaptScope = None,
    learning_rate: flags.LearningRate = None,
    adapter: flags.Adapter = None,
    save_adapter: flags.SaveAdapter = None,
    distributed: flags.Distributed = None,
    coordinator: flags.Coordinator = None,
    processes: flags.Processes = None,
    process_id: flags.ProcessId = None,
) -> None:
    """Answer a prompt, or a file of prompts."""
    from tts_jax.cli import generate as command

    with reporting_errors():
        command.run(flags.given(context))


@app.command()
def chat(
    context: typer.Context,
    config: flags.Config = None,
    system: flags.System = None,
    thinking: flags.Thinking = None,
    json: flags.Json = None,
    logprobs: flags.Logprobs = None,
    model: flags.Model = None,
    drafter: flags.Drafter = None,
    generation_config: flags.GenerationConfig = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    int8_drafter: flags.Int8Drafter = None,
    mesh: flags.Mesh = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    seed: flags.Seed = None,
    max_tokens: flags.MaxTokens = None,
    stop: flags.Stop = None,
    ignore_eos: flags.IgnoreEos = None,
    verify: flags.Verify = None,
    drafts: flags.Drafts = None,
    draft_length: flags.DraftLength = None,
    stride: flags.Stride = None,
    adapt: flags.Adapt = None,
    adapt_scope: flags.AdaptScope = None,
    learning_rate: flags.LearningRate = None,
    adapter: flags.Adapter = None,
    save_adapter: flags.SaveAdapter = None,
    distributed: flags.Distributed = None,
    coordinator: flags.Coordinator = None,
    processes: flags.Processes = None,
    process_id: flags.ProcessId = None,
) -> None:
    """Hold a conversation. Each line of standard input is a turn."""
    from tts_jax.cli import chat as command

    with reporting_errors():
        command.run(flags.given(context))


@app.command()
def serve(
    context: typer.Context,
    host: Annotated[str | None, flags.server("Any but loopback needs a key.", default="127.0.0.1")] = None,
    port: Annotated[int | None, flags.server("0 is any free one.", default="8000")] = None,
    api_key: Annotated[
        str | None, flags.server("What clients must send as a bearer token.", envvar="TTS_JAX_API_KEY")
    ] = None,
    max_queue: Annotated[
        int | None, flags.server("The most answers running or waiting.", default="1024")
    ] = None,
    config: flags.Config = None,
    thinking: flags.Thinking = None,
    model: flags.Model = None,
    drafter: flags.Drafter = None,
    generation_config: flags.GenerationConfig = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    int8_drafter: flags.Int8Drafter = None,
    mesh: flags.Mesh = None,
    batch_size: flags.BatchSize = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    max_tokens: flags.MaxTokens = None,
    verify: flags.Verify = None,
    drafts: flags.Drafts = None,
    draft_length: flags.DraftLength = None,
    stride: flags.Stride = None,
    adapt: flags.Adapt = None,
    adapt_scope: flags.AdaptScope = None,
    learning_rate: flags.LearningRate = None,
    adapter: flags.Adapter = None,
    save_adapter: flags.SaveAdapter = None,
    distributed: flags.Distributed = None,
    coordinator: flags.Coordinator = None,
    processes: flags.Processes = None,
    process_id: flags.ProcessId = None,
) -> None:
    """Serve OpenAI's API over HTTP. The sampling options are defaults, which a request may override."""
    from tts_jax.cli import serve as command

    with reporting_errors():
        command.run(flags.given(context))


@app.command()
def plan(
    ctx: typer.Context,
    model: flags.Model = None,
    drafter: flags.Drafter = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    int8_drafter: flags.Int8Drafter = None,
    mesh: flags.Mesh = None,
    batch_size: Annotated[int | None, flags.models("Prompts decoded at once.", default="1")] = None,
    device_memory: Annotated[
        str | None, flags.models("Such as 80GB.", default="that of the devices here")
    ] = None,
    bandwidth: Annotated[str | None, flags.models("Per second, such as 3.35TB.", default="by device")] = None,
    context: Annotated[
        int | None, flags.models("Tokens in a prompt and its answer.", default="32768")
    ] = None,
    adapt: flags.Adapt = None,
    adapt_scope: flags.AdaptScope = None,
    config: flags.Config = None,
    json: flags.Json = None,
) -> None:
    """Work out the memory and the speed of a pair from its configs alone."""
    from tts_jax.cli import plan as command

    with reporting_errors():
        command.run(flags.given(ctx))


@app.command()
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
    from tts_jax.cli import bench as command

    with reporting_errors():
        command.run(flags.given(context))


@app.command()
def distill(
    context: typer.Context,
    model: Annotated[str | None, flags.models("The target.", default=DEFAULT_MODEL)] = None,
    kind: Annotated[str | None, flags.models("dflash, eagle3, pard or model.")] = None,
    base: Annotated[
        str | None, flags.models("What pard or model starts from.", default="the target, cut")
    ] = None,
    layers: Annotated[int | None, flags.models("The drafter's layers.", default="by kind")] = None,
    dtype: flags.Dtype = None,
    output: Annotated[Path | None, flags.io("A new folder for the drafter.")] = None,
    prompts: Annotated[Path | None, flags.io("A file of prompts.", default="the target writes them")] = None,
    prompt_field: flags.PromptField = None,
    texts: Annotated[Path | None, flags.io("A file of texts, or the output of an earlier run.")] = None,
    config: flags.Config = None,
    resume: Annotated[bool | None, flags.io("Go on from the latest checkpoint in --output.")] = None,
    minutes: Annotated[float | None, flags.training("For the whole command.", default="30")] = None,
    length: Annotated[
        int | None, flags.training("Tokens in a text, its prompt included.", default="256")
    ] = None,
    draft_length: Annotated[int | None, flags.training("Tokens in a draft.", default="7")] = None,
    batch_size: Annotated[int | None, flags.training("Texts in a step.", default="1")] = None,
    learning_rate: Annotated[float | None, flags.training("At its peak.", default="by kind")] = None,
    temperature: Annotated[
        float | None, flags.training("Of the target's answers.", default=flags.MODELS_OWN)
    ] = None,
    seed: Annotated[int | None, flags.training("Of the answers and the weights.", default="0")] = None,
) -> None:
    """Train a new drafter for a target."""
    started, terminal = time.monotonic(), Terminal()
    with reporting_errors():
        options = resolve_distill(flags.given(context))
        allocator.keep_freed_memory()
        from tts_jax.distill.run import Distillation

        Distillation(options, terminal.progress, lambda report: note(str(report)), started).run()
    note(f"Wrote {options.output}")


@app.command()
def export(
    drafter: Annotated[str, typer.Option(help="The Hub id or folder that the adapter was learned on.")],
    adapter: Annotated[Path, typer.Option(help="A folder that --save-adapter wrote.")],
    output: Annotated[Path, typer.Option(help="A new folder.")],
) -> None:
    """Merge an adapter into its drafter, in the layout that other engines read."""
    from tts_jax.loading.export import export as merge

    with reporting_errors():
        merge(drafter, adapter, output)
    note(f"Wrote {output}")
