"""Flags, their help, and the run files under them. No model is loaded."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from tts_jax.bench import grid
from tts_jax.cli import flags, run_file
from tts_jax.cli.main import app
from tts_jax.errors import InputError
from tts_jax.options import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_command(app).commands
SCHEMA = {"type": "object", "required": ["name"]}
TOOLS = [{"type": "function", "function": {"name": "now"}}]

_MODELS = "config json model drafter dtype quantize int8-drafter no-int8-drafter mesh adapt adapt-scope"
_CHAT = f"""{_MODELS} system thinking no-thinking no-json logprobs no-logprobs temperature top-k top-p min-p
    repetition-penalty presence-penalty seed max-tokens stop ignore-eos no-ignore-eos verify drafts
    draft-length stride learning-rate adapter save-adapter distributed coordinator processes process-id"""
RELEASED = {
    "generate": f"{_CHAT} prompts dataset prompt-field raw no-raw output resume no-resume batch-size samples",
    "chat": _CHAT,
    "plan": f"{_MODELS} batch-size device-memory bandwidth context",
    "bench": """config prompts dataset prompt-field count output resume phases no-phases model drafter dtype
        quantize mesh batch-size temperature seed max-tokens""",
    "distill": """model kind base layers dtype output prompts prompt-field texts config resume minutes length
        draft-length batch-size learning-rate temperature seed""",
    "export": "drafter adapter output",
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parsed(line):
    name, *words = shlex.split(line)
    return flags.given(COMMANDS[name].make_context(name, words).params)


def resolved(line):
    return run_file.resolve(parsed(f"generate {line}"))


@pytest.mark.parametrize("name", RELEASED)
def test_every_flag_of_the_first_release_is_still_taken(name):
    taken = {flag for each in COMMANDS[name].params for flag in (*each.opts, *each.secondary_opts)}
    assert {f"--{flag}" for flag in RELEASED[name].split()} <= taken


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_has_every_flag_and_examples_that_parse(name):
    shown = CliRunner().invoke(app, [name, "-h"], env={"COLUMNS": "80"}).stdout
    assert shown == CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).stdout
    options, examples = shown.split("Examples:\n")
    assert max(map(len, shown.splitlines())) <= 80
    listed = re.findall(r"^  (--\S+|PROMPT)", options.replace("[no-]", ""), re.MULTILINE)
    assert sorted(map(str.lower, listed)) == sorted(each.opts[0] for each in COMMANDS[name].params)
    assert (DEFAULT_MODEL in options) == (name != "export")
    given = [parsed(line.removeprefix("  tts-jax ")) for line in examples.splitlines()]
    assert any(given)


def test_help_gives_choices_defaults_and_switches():
    words = " ".join(CliRunner().invoke(app, ["generate", "-h"]).stdout.split())
    assert "One of auto, on or off. [default: auto]" in words
    assert "--[no-]parallel-tool-calls Allow several calls in one answer. [default: on]" in words
    assert "--raw Skip the chat template. --" in words


def test_the_key_of_the_server_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("TTS_JAX_API_KEY", "secret")
    assert parsed("serve --port 0") == {"api_key": "secret", "port": 0}


def test_flags_give_the_rest_of_a_request():
    Path("tools.json").write_text(json.dumps(TOOLS))
    options = resolved(
        """--tools tools.json --tool-choice now --no-parallel-tool-calls --top-logprobs 3 --echo --json
        --max-tokens 0 --frequency-penalty -0.5 --logit-bias '{"7": -100}' --regex 'a+' --stop x --stop y
        --chat-template-kwargs '{"effort": "low"}'"""
    )
    assert options.generation.model_dump(exclude_unset=True) == {
        "tools": TOOLS,
        "tool_choice": "now",
        "parallel_tool_calls": False,
        "top_logprobs": 3,
        "echo": True,
        "max_tokens": 0,
        "frequency_penalty": -0.5,
        "logit_bias": {7: -100},
        "regex": "a+",
        "stop": ("x", "y"),
        "chat_template_kwargs": {"effort": "low"},
    }


def test_a_schema_and_tools_may_be_files_or_written_in_place():
    Path("{schema}.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    Path("tools.json").write_text(json.dumps(TOOLS))
    Path("paths.toml").write_text('json-schema = "{schema}.json"\ntools = "tools.json"')
    Path("tables.toml").write_text(
        'json_schema = {type = "object", required = ["name"]}\n[[tools]]\nname = "now"'
    )
    for line in (
        "--config paths.toml",
        "--config tables.toml",
        "--json-schema {schema}.json --tools tools.json",
        f"--json-schema '{json.dumps(SCHEMA)}' --tools '{json.dumps(TOOLS)}'",
    ):
        options = resolved(line).generation
        assert (options.json_schema, options.tools) == (SCHEMA, TOOLS)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--json-schema absent.json", "cannot read absent.json"),
        ("--json-schema cut.json", "cut.json: .* is not JSON"),
        ("--json-schema null.json", "json_schema cannot be"),
        ("--tools deep.json", "deep.json: .* nested past the limit"),
        ("--tools null.json", "tools must be a list"),
        ("--logit-bias 7=1", "'7=1' is not JSON"),
        ("--logprobs", "--logprobs needs --json or --output"),
        ("--top-logprobs 2", "--top-logprobs needs --json or --output"),
        ("--echo", "--echo needs --json or --output"),
        ("--max-tokens 0", "max_tokens cannot be 0 without echo"),
        ("--limit 0", "limit cannot be 0"),
    ],
)
def test_bad_values_are_named(line, cause):
    Path("cut.json").write_text('{"type": ')
    Path("null.json").write_text("null")
    Path("deep.json").write_text("[" * 150 + "]" * 150)
    with pytest.raises(InputError, match=cause):
        resolved(line)


def test_every_option_is_in_the_manual_and_every_flag_is_an_option():
    names = {parameter.name for parameter in COMMANDS["generate"].params}
    assert names - {"config"} <= run_file.KEYS
    manual = (ROOT / "docs" / "command-line.md").read_text()
    assert [
        key
        for key in run_file.KEYS
        if f"`{key}`" not in manual and f"--{key.replace('_', '-')}" not in manual
    ] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.toml")), ids=lambda path: path.name)
def test_shipped_run_files_are_valid(path):
    if path.name.startswith("distill"):
        assert run_file.resolve_distill({"config": path, "kind": "dflash", "output": "new"}).minutes
    elif path.name.startswith("bench") or path.parent.name == "papers":
        assert len(grid.expand(run_file.over_run_file({"config": path}, grid.KEYS))[1]) > 2
    else:
        assert run_file.resolve({"config": path}).engine.model_fields_set >= {"model"}
