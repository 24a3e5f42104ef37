"""The flags that several commands share. None is the default of each, so that a run file can show through."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tts_jax.options import DEFAULT_MODEL


def given(context: typer.Context) -> dict[str, Any]:
    return {name: value for name, value in context.params.items() if value not in (None, (), [])}


def _in_panel(panel: str) -> Any:
    def flag(description: str, *names: str, default: str | bool = False, envvar: str | None = None) -> Any:
        return typer.Option(
            *names, help=description, show_default=default, envvar=envvar, rich_help_panel=panel
        )

    return flag


io, models, sampling, speculation, training, hosts, server = map(
    _in_panel,
    ("Input and output", "Models", "Sampling", "Speculation", "Training", "Several hosts", "Server"),
)
MODELS_OWN, _DEVICE, _PLANNED = "the model's", "by device", "the planner's"

PromptField = Annotated[str | None, io("The field of each record that holds its prompt.")]
Config = Annotated[Path | None, io("A TOML run file. Flags override it.")]
System = Annotated[str | None, io("A system prompt.")]
Thinking = Annotated[bool | None, io("Switch a reasoning model's thinking on or off.")]
Json = Annotated[bool | None, io("Print JSON lines in place of text.")]
Logprobs = Annotated[bool | None, io("Add each token's log-probability to them.")]

Model = Annotated[
    str | None, models("A Hub id, with optional @revision, or a folder.", default=DEFAULT_MODEL)
]
Drafter = Annotated[str | None, models("A Hub id, a folder, mtp, ngram, none or auto.", default="auto")]
GenerationConfig = Annotated[
    str | None, models("What to obey of generation_config.json: all or sampling.", default="all")
]
Dtype = Annotated[str | None, models("float32 or bfloat16.", default=_DEVICE)]
Quantize = Annotated[str | None, models("int8. It changes the output a little.", default="off")]
Int8Drafter = Annotated[bool | None, models("Quantise the drafter, which cannot change it.", default=_DEVICE)]
Mesh = Annotated[str | None, models("Such as tensor=4,expert=2 or data=8.", default="all devices")]
BatchSize = Annotated[int | None, models("The most prompts decoded at once.", default="what fits and pays")]

Temperature = Annotated[float | None, sampling("0 is greedy.", default="the model's, else 0.7")]
TopK = Annotated[int | None, sampling("0 is off.", default=MODELS_OWN)]
TopP = Annotated[float | None, sampling("1 is off.", default=MODELS_OWN)]
MinP = Annotated[float | None, sampling("0 is off.", default=MODELS_OWN)]
RepetitionPenalty = Annotated[float | None, sampling("1 is off.", default=MODELS_OWN)]
PresencePenalty = Annotated[float | None, sampling("0 is off.", default=MODELS_OWN)]
Seed = Annotated[int | None, sampling("Repeats a run.", default="random")]
MaxTokens = Annotated[int | None, sampling("The longest answer.", default="the model's, else 32768")]
Stop = Annotated[list[str] | None, sampling("End the answer before this text. Repeats.")]
IgnoreEos = Annotated[bool | None, sampling("Go on past end tokens.")]

Verify = Annotated[
    str | None, speculation("spectr-gbv, balanced, coupled, token, spectr or gbv.", default="spectr-gbv")
]
Drafts = Annotated[int | None, speculation("K, drafts per round.", default=_PLANNED)]
DraftLength = Annotated[int | None, speculation("L, tokens per draft.", default=_PLANNED)]
Stride = Annotated[int | None, speculation("S, rounds per update.", default=_PLANNED)]
Adapt = Annotated[str | None, speculation("Train the drafter: auto, on or off.", default="auto")]
AdaptScope = Annotated[str | None, speculation("One adapter per run or per request.", default="run")]
LearningRate = Annotated[float | None, speculation("Adam's step size.", default="by drafter")]
Adapter = Annotated[Path | None, speculation("Start from a saved adapter.")]
SaveAdapter = Annotated[Path | None, speculation("Save what was learned to a new folder.")]

Distributed = Annotated[bool | None, hosts("Join the other hosts of a TPU slice or a Slurm job.")]
Coordinator = Annotated[str | None, hosts("Elsewhere: HOST:PORT of process 0.")]
Processes = Annotated[int | None, hosts("How many there are.")]
ProcessId = Annotated[int | None, hosts("This one's number, from 0.")]
