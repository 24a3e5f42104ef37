"""The commands and their flags. Nothing here imports JAX."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tts_jax.cli.run_file import resolve_distill
from tts_jax.cli.terminal import Terminal, note, quieten_libraries, reporting_errors
from tts_jax.options import DEFAULT_MODEL

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Faster generation from large language models, with the same output."""
    quieten_libraries()


def _flags(panel: str) -> Any:
    def flag(description: str, *names: str, default: str | bool = False, **more: Any) -> Any:
        return typer.Option(*names, help=description, show_default=default, rich_help_panel=panel, **more)

    return flag


_io, _models, _sampling, _speculation = map(_flags, ("Input and output", "Models", "Sampling", "Speculation"))
_training = _flags("Training")
_MODEL, _DEVICE, _PLANNED = "the model's", "by device", "the planner's"


def _given(context: typer.Context) -> dict[str, Any]:
    return {name: value for name, value in context.params.items() if value not in (None, (), [])}


@app.command()
def generate(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="The prompt, or - for standard input.")] = None,
    prompts: Annotated[Path | None, _io("A JSON Lines file of prompts.")] = None,
    prompt_field: Annotated[str | None, _io("The field of each record that holds its prompt.")] = None,
    config: Annotated[Path | None, _io("A TOML run file. Flags override it.")] = None,
    raw: Annotated[bool | None, _io("Skip the chat template.", "--raw/--no-raw")] = None,
    system: Annotated[str | None, _io("A system prompt.")] = None,
    thinking: Annotated[bool | None, _io("Switch a reasoning model's thinking on or off.")] = None,
    json: Annotated[bool | None, _io("Print one JSON line per answer.")] = None,
    output: Annotated[Path | None, _io("Write those lines to a new file.")] = None,
    logprobs: Annotated[bool | None, _io("Add each token's log-probability to them.")] = None,
    model: Annotated[
        str | None, _models("A Hub id, with optional @revision, or a folder.", default=DEFAULT_MODEL)
    ] = None,
    drafter: Annotated[
        str | None, _models("A Hub id, a folder, ngram, none or auto.", default="auto")
    ] = None,
    dtype: Annotated[str | None, _models("float32 or bfloat16.", default=_DEVICE)] = None,
    batch_size: Annotated[int | None, _models("Prompts decoded at once.", default=_DEVICE)] = None,
    temperature: Annotated[float | None, _sampling("0 is greedy.", default="the model's, else 0.7")] = None,
    top_k: Annotated[int | None, _sampling("0 is off.", default=_MODEL)] = None,
    top_p: Annotated[float | None, _sampling("1 is off.", default=_MODEL)] = None,
    min_p: Annotated[float | None, _sampling("0 is off.", default=_MODEL)] = None,
    repetition_penalty: Annotated[float | None, _sampling("1 is off.", default=_MODEL)] = None,
    presence_penalty: Annotated[float | None, _sampling("0 is off.", default=_MODEL)] = None,
    seed: Annotated[int | None, _sampling("Repeats a run.", default="random")] = None,
    samples: Annotated[int | None, _sampling("Answers per prompt.", default="1")] = None,
    max_tokens: Annotated[int | None, _sampling("The longest answer.", default="32768")] = None,
    stop: Annotated[list[str] | None, _sampling("End the answer before this text. Repeats.")] = None,
    ignore_eos: Annotated[bool | None, _sampling("Go on past end tokens.")] = None,
    verify: Annotated[
        str | None, _speculation("spectr-gbv, balanced, coupled, token, spectr or gbv.", default="spectr-gbv")
    ] = None,
    drafts: Annotated[int | None, _speculation("K, drafts per round.", default=_PLANNED)] = None,
    draft_length: Annotated[int | None, _speculation("L, tokens per draft.", default=_PLANNED)] = None,
    stride: Annotated[int | None, _speculation("S, rounds per update.", default=_PLANNED)] = None,
    adapt: Annotated[str | None, _speculation("Train the drafter: auto, on or off.", default="auto")] = None,
    adapt_scope: Annotated[
        str | None, _speculation("One adapter per run or per request.", default="run")
    ] = None,
    learning_rate: Annotated[float | None, _speculation("Adam's step size.", default="6e-4")] = None,
    adapter: Annotated[Path | None, _speculation("Start from a saved adapter.")] = None,
    save_adapter: Annotated[Path | None, _speculation("Save what was learned to a new folder.")] = None,
) -> None:
    """Answer a prompt, or a file of prompts."""
    from tts_jax.cli import generate as command

    with reporting_errors():
        command.run(_given(context))


@app.command()
def distill(
    context: typer.Context,
    model: Annotated[str | None, _models("The target.", default=DEFAULT_MODEL)] = None,
    kind: Annotated[str | None, _models("dflash, eagle3, pard or model.")] = None,
    base: Annotated[str | None, _models("What pard or model starts from.", default="the target, cut")] = None,
    layers: Annotated[int | None, _models("The drafter's layers.", default="by kind")] = None,
    dtype: Annotated[str | None, _models("float32 or bfloat16.", default=_DEVICE)] = None,
    output: Annotated[Path | None, _io("A new folder for the drafter.")] = None,
    prompts: Annotated[Path | None, _io("JSON Lines of prompts.", default="the target writes them")] = None,
    prompt_field: Annotated[str | None, _io("The field of each record that holds its prompt.")] = None,
    texts: Annotated[Path | None, _io("JSON Lines of texts, or the output of an earlier run.")] = None,
    config: Annotated[Path | None, _io("A TOML run file. Flags override it.")] = None,
    resume: Annotated[bool | None, _io("Go on from the latest checkpoint in --output.")] = None,
    minutes: Annotated[float | None, _training("For the whole command.", default="30")] = None,
    length: Annotated[int | None, _training("Tokens in a text, its prompt included.", default="256")] = None,
    draft_length: Annotated[int | None, _training("Tokens in a draft.", default="7")] = None,
    batch_size: Annotated[int | None, _training("Texts in a step.", default="1")] = None,
    learning_rate: Annotated[float | None, _training("At its peak.", default="by kind")] = None,
    temperature: Annotated[float | None, _training("Of the target's answers.", default=_MODEL)] = None,
    seed: Annotated[int | None, _training("Of the answers and the weights.", default="0")] = None,
) -> None:
    """Train a new drafter for a target."""
    started, terminal = time.monotonic(), Terminal()
    with reporting_errors():
        options = resolve_distill(_given(context))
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
    from tts_jax.checkpoints.export import export as merge

    with reporting_errors():
        merge(drafter, adapter, output)
    note(f"Wrote {output}")
