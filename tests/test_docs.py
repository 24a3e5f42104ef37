"""The manual's examples and the notebooks, run on tiny models in place of the ones that they name."""

import importlib
import json
import os
import re
import shlex
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from benchmarks import shapes, tables
from tests.support import tools
from tts_jax.cli import run_file
from tts_jax.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(plt, "show", plt.close)


@pytest.fixture
def large(tmp_path):
    (tmp_path / "large").mkdir()
    (tmp_path / "large" / "config.json").write_text(json.dumps(shapes.QWEN35_122B))
    return str(tmp_path / "large")


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def check_python(names):
    assert len(names["results"]) == 2
    assert names["out"].mask[:, 0].all()
    assert names["kept"].mean() - 1 == pytest.approx(2.28, abs=0.05)


def check_rl(names):
    """A tiny model's rewards are mostly noise, so this checks the parts of the last step."""
    model, params, tokens, mask, sampled = map(names.get, ("model", "params", "tokens", "mask", "sampled"))
    advantages = np.resize([1.0, -1.0], (len(tokens), 1))

    def logprobs(tensors):
        every = np.array(jax.nn.log_softmax(model.logits(tensors, tokens[:, :-1])))
        return np.take_along_axis(every, tokens[:, 1:, None], -1)[..., 0] * mask[:, 1:]

    assert np.abs(logprobs(params) - sampled[:, 1:]).sum() / mask.sum() < 0.1
    stepped, _ = names["train"](params, names["optimizer"].init(params), tokens, mask, sampled, advantages)
    assert (advantages * (logprobs(stepped) - logprobs(params))).sum() > 0
    for name, held in names["engine"].weights.target.items():
        np.testing.assert_array_equal(held, params[name].astype(held.dtype))
    assert sum(each.stats.updates for each in names["answers"]) > 0
    assert Path("trained/model.safetensors").is_file()


def check_extending(names):
    assert names["guessed"].token_ids == names["learned"].token_ids == names["checked"].token_ids
    assert names["lossy"].token_ids != names["checked"].token_ids
    assert [row.arm for row in names["rows"]] == ["plain", "mine", "ngram"]


CHECKS = {"python.md": check_python, "rl.md": check_rl, "extending.md": check_extending}
"""What a page's examples must show, beyond running."""


@pytest.mark.full
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_python_examples_run(page, target, drafter):
    code = examples(page).replace(
        'Instruct")\nprint(engine', f'Instruct", drafter="{drafter}")\nprint(engine'
    )
    code = re.sub(r"HuggingFaceTB/SmolLM2-(1\.7B|360M)-Instruct", lambda _: str(target), code)
    code = code.replace("range(STEPS)", "range(2)")
    names = {"__name__": "__main__"}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(drafter)), names)
    if check := CHECKS.get(page.name):
        check(names)


def commands():
    """Those in the manual's code blocks, but for synopses and pipelines."""
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^    (?:tts-jax|scripts/run) ([^\[|$\n]+)$", text, re.MULTILINE)
    return [shlex.split(line) for line in dict.fromkeys(lines)]


@pytest.mark.parametrize("words", commands(), ids=lambda words: " ".join(words)[:50])
def test_each_command_of_the_manual_parses_and_its_run_file_exists(words):
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    _, leftover, _ = command.make_parser(typer.Context(command)).parse_args(list(words))
    assert leftover == []
    if "--config" in words:
        assert run_file.read_text(ROOT / words[words.index("--config") + 1])


def test_each_benchmark_of_the_manual_takes_its_options():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^    python -m (benchmarks\.[a-z].*)$", text, re.MULTILINE)
    assert lines
    for module, *words in map(shlex.split, lines):
        command = typer.main.get_command(tables.command(importlib.import_module(module).measure))
        command.make_context(module, words)


REQUESTS = {"--regex", "--json-schema", "--tools", "--echo"}


@pytest.mark.full
def test_the_commands_with_schemas_tools_and_scores_run(target):
    Path("person.json").write_text(json.dumps(tools.PLACE))
    Path("tools.json").write_text(json.dumps([tools.REST]))
    # A random model would go on making calls until its context is full.
    printed = ""
    for words in (each for each in commands() if REQUESTS & {*each} and "--dataset" not in each):
        done = CliRunner().invoke(
            app, [*words, "--model", str(target), "--drafter", "none", "--no-parallel-tool-calls"]
        )
        assert done.exit_code == 0, done.stderr
        printed += done.stdout
    for part in (
        r"^19\d\d$",
        '^{"name": ".*}$',
        '"finish_reason": "tool_calls"',
        r'"prompt_logprobs": \[null, -',
    ):
        assert re.search(part, printed, re.MULTILINE)


@pytest.mark.full
def test_the_commands_that_save_and_load_a_memory_run(target):
    for words in (each for each in commands() if "memory" in each):
        done = CliRunner().invoke(app, [*words, "--model", str(target), "--max-tokens", "4"])
        assert done.exit_code == 0, done.stderr
    assert Path("remembered/memory.safetensors").stat().st_size > 1000


def test_the_commands_that_need_only_a_model_run(target, drafter, large):
    Path("FILE").write_text("One prompt\nAnother\n")
    small = {
        "generate": ["--model", target, "--drafter", drafter, "--max-tokens", 4],
        "plan": ["--model", large],
    }
    small["chat"] = small["generate"]
    runnable = [
        x
        for x in commands()
        if x[0] in small and (x[0] == "plan" or not {"--mesh", "--dataset", "memory", *REQUESTS} & {*x})
    ]
    assert {words[0] for words in runnable} == small.keys()
    for words in runnable:
        done = CliRunner().invoke(app, [*words, *map(str, small[words[0]])], input="Hello\n")
        assert done.exit_code == 0, done.stderr


def run_notebook(name, **parameters):
    """Runs every cell, with the form fields that are named set as a user would set them."""
    notebook, names = nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4), {}
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            fill = lambda found: f"{found[1]} = {parameters[found[1]]!r}"  # noqa: E731
            exec(re.sub(rf"^({'|'.join(parameters)}) = .*# @param.*", fill, cell.source, flags=re.M), names)
    return names


@pytest.mark.full
def test_the_quick_start_runs(target, drafter, capsys):
    stats = run_notebook("1-quick-start", MODEL=str(target), DRAFTER=str(drafter), MAX_TOKENS=40)["stats"]
    assert "fallen back to the CPU" in capsys.readouterr().out
    assert stats["plain"].tokens == stats["frozen"].tokens == stats["learning"].tokens
    assert stats["learning"].updates > stats["frozen"].updates == 0


@pytest.mark.full
def test_the_notebook_of_pure_functions_shows_exactness(target, drafter):
    shares = run_notebook("2-pure-functions", MODEL=str(target), DRAFTER=str(drafter))["shares"]
    exact = [name for name, share in shares.items() if np.allclose(share, shares["target"], atol=0.006)]
    assert exact == ["target", "spectr-gbv", "your rule"]


@pytest.mark.full
def test_the_sharding_notebook_runs(target, large):
    names = run_notebook("3-sharding", MODEL=str(target), LARGE=large)
    assert len(names["out"].tokens.sharding.device_set) == 4
    assert ["It fits." in plan for plan in names["plans"]] == [False, True]
