"""The commands, and the options that each takes. Nothing here imports JAX."""

import gc
import importlib
import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from tts_jax import __version__
from tts_jax.bench.grid import BenchOptions
from tts_jax.cli import allocator, flags, help
from tts_jax.cli.run_file import SERVER_DEFAULTS, CommandOptions, RunFileOption
from tts_jax.cli.terminal import quieten_libraries, reporting_errors
from tts_jax.options import (
    PROMPT_FIELD,
    DistillOptions,
    EngineOptions,
    ExportOptions,
    GenerationOptions,
    PlanOptions,
    Section,
    ServerOptions,
)

_OF_A_RUN = (CommandOptions, RunFileOption, EngineOptions, GenerationOptions)
_OF_A_JOB = ("prompt", "prompts", "dataset", "prompt_field", "limit", "samples", "output", "resume")
_ONE_AT_ONCE = Section.MODELS("Prompts decoded at once.", unset="1")

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="\b\nExamples:\n"
    '  tts-jax generate "Why is the sky blue?"\n'
    "  tts-jax chat --model Qwen/Qwen3-4B\n"
    "  tts-jax generate --help",
)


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


def _add(name: str, summary: str, parameters: Sequence[inspect.Parameter], *examples: str) -> None:
    """The command is `run` in the module of its name, which is imported only if it is chosen."""

    def command(**values: Any) -> None:
        with reporting_errors():
            importlib.import_module(f"tts_jax.cli.{name}").run(flags.given(values))

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    epilog = "\n".join(f"tts-jax {name} {each}".strip() for each in examples)
    app.command(name, cls=help.Command, help=summary, epilog=epilog)(command)


_add(
    "generate",
    "Answer a prompt, or a file of prompts.",
    flags.of(*_OF_A_RUN, without=["load"]),
    '"Why is the sky blue?" --temperature 0',
    "--prompts questions.csv --output answers.jsonl --resume",
    "--dataset gsm8k --limit 16 --samples 4 --json",
    '"Invent a person." --json-schema person.json',
    '"The cat sat on the mat." --raw --echo --max-tokens 0 --json',
)
_add(
    "chat",
    "Hold a conversation. In a terminal, /help lists its commands and keys. Piped input is one turn a line.",
    flags.of(
        *_OF_A_RUN,
        without=[*_OF_A_JOB, "raw", "batch_size", "echo", "tools", "tool_choice", "parallel_tool_calls"],
    ),
    "",
    '--model Qwen/Qwen3-4B --system "Answer briefly."',
    "--load trip.json",
)
_add(
    "serve",
    "Serve OpenAI's API over HTTP. The sampling options are defaults, which a request may override.",
    flags.of(
        ServerOptions,
        *_OF_A_RUN,
        without=[*_OF_A_JOB, "json", "load", *GenerationOptions.model_fields.keys() - SERVER_DEFAULTS],
    ),
    "",
    "--model Qwen/Qwen3-8B --port 8080 --batch-size 32",
)
_add(
    "plan",
    "Work out memory and speed without fetching any weights.",
    [
        *flags.of(
            *_OF_A_RUN,
            only="config json model drafter dtype quantize int8_drafter mesh adapt adapt_scope".split(),  # noqa: SIM905
            batch_size=_ONE_AT_ONCE,
        ),
        *flags.of(PlanOptions),
    ],
    "--model Qwen/Qwen3-8B --device-memory 24GB --context 8192",
    "--model Qwen/Qwen3-32B --device-memory 80GB --mesh tensor=2",
)
_add(
    "bench",
    "Time settings beside plain decoding, and write a report.",
    [
        *flags.of(
            BenchOptions,
            prompts=Section.FILES("A file of prompts.", unset="a built-in set"),
            dataset=Section.FILES("A named set of prompts, such as gsm8k.", value="NAME"),
            prompt_field=Section.FILES(PROMPT_FIELD, value="NAME"),
            count=Section.FILES("How many prompts of each set to use."),
            output=Section.FILES("A new folder.", value="DIR"),
            resume=Section.FILES("Go on with --output, if it exists."),
            phases=Section.FILES("Time the parts of a round too."),
        ),
        *flags.of(
            *_OF_A_RUN,
            only=["config", "model", "drafter", "dtype", "quantize", "mesh", "temperature", "verify"],
            batch_size=_ONE_AT_ONCE,
            seed=Section.SAMPLING("The same seed repeats a run.", unset="0"),
            max_tokens=Section.SAMPLING("The longest answer.", unset="128"),
        ),
    ],
    "",
    "--dataset gsm8k --dataset humaneval --count 20 --output report",
)
_add(
    "distill",
    "Train a new drafter for a target.",
    flags.of(DistillOptions, RunFileOption),
    "--kind eagle3 --output my-drafter --minutes 60",
    "--kind dflash --prompts questions.jsonl --output my-drafter",
)
_add(
    "export",
    "Merge an adapter into its drafter, for other engines.",
    flags.of(ExportOptions),
    "--drafter my-drafter --adapter learned --output merged",
)
