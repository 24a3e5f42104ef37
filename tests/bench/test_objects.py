"""A drafter or a rule of the caller's, by import name."""

import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tts_jax
from tts_jax.bench.grid import expand
from tts_jax.cli.main import app

MODULE = """
import tts_jax

drafter = tts_jax.NgramDrafter(2)

def rule(key, tree, draft_probs, target_probs):
    return tts_jax.verify.Verdict(0, 7)
"""


@pytest.fixture(autouse=True)
def _my_module(tmp_path, monkeypatch):
    (tmp_path / "my_module.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_module", None)


@pytest.mark.full
def test_the_command_runs_them_beside_plain_decoding_and_does_not_resume(target):
    Path("run.toml").write_text('arms = [{ name = "mine", verify = "my_module:rule" }]')
    command = f"bench --config run.toml --drafter my_module:drafter --model {target} --count 1"
    command += " --max-tokens 4"
    assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    plain, mine = json.loads(Path("bench-results/measurements.json").read_text())["measurements"]
    assert plain["token_ids"] != mine["token_ids"] == [7] * 4
    settings = json.loads(Path("bench-results/results.json").read_text())["arms"]["mine"]
    assert (settings["drafter"], settings["verify"]) == ("NgramDrafter (in memory)", "rule (in memory)")
    assert "may have changed" in CliRunner().invoke(app, [*command.split(), "--resume"]).stderr


def test_a_list_of_objects_makes_an_arm_of_each():
    drafters = [tts_jax.NgramDrafter(1), "my_module:drafter", "ngram"]
    plain, *arms = expand({"arms": [{"name": "a", "drafter": drafters}]})[1]
    assert [arm.name.removeprefix("a, drafter ") for arm in arms] == [repr(drafters[0]), *drafters[1:]]
    assert [arm.objects and arm.objects.drafter.longest_suffix for arm in (plain, *arms)] == [
        None,
        1,
        2,
        None,
    ]


def test_a_folder_comes_before_an_import_name():
    Path("my_module:drafter").mkdir()
    assert expand({"drafter": "my_module:drafter"})[1][1].objects is None


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"verify": "absent_module:rule"}, "PYTHONPATH"),
        ({"verify": "my_module:absent"}, "has no attribute"),
        ({"verify": "my_module.__main__:rule"}, "verify cannot be"),
        ({"verify": "my_module:drafter"}, "a rule must be"),
        ({"drafter": "my_module:rule"}, "a drafter must be"),
        ({"drafter": "my_module:drafter", "handicap": "random"}, "loaded by name"),
    ],
)
def test_bad_import_names_are_refused(given, cause):
    with pytest.raises(tts_jax.InputError, match=cause):
        expand(given)
