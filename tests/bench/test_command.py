import csv
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support import tiny
from tts_jax import InputError
from tts_jax.bench import figures, plots
from tts_jax.bench.grid import expand
from tts_jax.bench.measure import Benchmark, Measurement
from tts_jax.bench.phases import Phases
from tts_jax.cli.main import app
from tts_jax.system.progress import silent

NAME = "=1+$\\\\bad{$ <b>[red]\\u001b[2J"


def test_a_grid_is_measured_reported_and_resumed(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = shutil.copytree(target, "target")
    Path("run.toml").write_text(
        f'ignore-eos = true\n[[arms]]\nname = "{NAME}"\ndrafts = 1\ndraft-length = [3]\nadapt = "off"'
    )

    def invoke(*more):
        command = [
            "bench",
            "--config",
            "run.toml",
            "--model",
            target,
            "--drafter",
            target,
            "--count",
            2,
            *more,
        ]
        return CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)

    done = invoke("--max-tokens", 12)
    assert "<b>[red]" in done.stdout
    assert not any(
        "\x1b" in text for text in (done.output, *map(Path.read_text, Path("bench-results").iterdir()))
    )
    plain, drafted = json.loads(Path("bench-results/results.json").read_text())["rows"]
    assert [(row["tokens"], row["acceptance_length"]) for row in (plain, drafted)] == [(24, 1), (24, 4)]
    assert list(csv.reader(Path("bench-results/results.csv").read_text().splitlines()))[2][0].startswith("'=")
    assert (plain["rule_seconds_per_round"], drafted["update_seconds_per_round"]) == (None, 0)
    assert drafted["target_seconds_per_round"] > 0
    page = Path("bench-results/report.html").read_text()
    assert ("<b>" in page, page.count("<mark>")) == (False, 1 + 9)

    stored = json.loads((path := Path("bench-results/measurements.json")).read_text())
    path.write_text(json.dumps(stored | {"measurements": stored["measurements"][:3]}))
    assert "exists already" in invoke("--max-tokens", 12).stderr
    assert "other arms or prompts" in invoke("--max-tokens", 13, "--resume").stderr
    assert invoke("--max-tokens", 12, "--resume").exit_code == 0
    resumed = json.loads(path.read_text())["measurements"]
    assert (resumed[:3], len(resumed)) == (stored["measurements"][:3], 4)
    tiny.save(tiny.model(seed=1), target)
    assert "have changed since" in invoke("--max-tokens", 12, "--resume").stderr


@pytest.mark.parametrize("handicap", ["pruned", "random"])
def test_a_handicapped_drafter_is_not_checked_against_its_files(handicap, target, tmp_path):
    given = {"model": target, "drafter": target, "count": 1, "output": tmp_path / "out"}
    benchmark = Benchmark(*expand(given | {"arms": [{"name": "a", "handicap": handicap}]}), silent)
    assert benchmark.engines["a"].pair.abstract_weights() is None


def test_a_turn_with_no_room_is_not_measured_as_an_empty_answer(target, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps({"turns": ["a", "b" * 2012]}))
    given = {"model": target, "prompts": [tmp_path / "p.json"], "output": tmp_path / "out"}
    given |= {"max_tokens": 12, "ignore_eos": True, "arms": [{"name": "a", "drafter": "ngram"}]}
    with pytest.raises(InputError, match="record 0, turn 1: the earlier turns have left no room"):
        next(Benchmark(*expand(given), silent).run())


def test_figures_are_paired_over_prompts():
    _, arms = expand({"arms": [{"name": "slow"}, {"name": "quick"}]})

    def answer(arm, place, size, seconds):
        tokens = [place] * 8 * (1 + place)
        sizes = [size] * (len(tokens) // size)
        return Measurement(
            arm=arm,
            prompts="p",
            place=place,
            seconds=seconds * len(tokens) ** 2,
            updates=0,
            token_ids=tokens,
            round_sizes=sizes,
        )

    arms_of = [("plain", 1, 1), ("slow", 2, 2), ("quick", 4, 0.25)]
    _, slow, quick = figures.summarise(
        arms, [answer(a, n, size, s) for n in (0, 1) for a, size, s in arms_of], {}
    )
    assert [*slow.speed_up, *quick.speed_up, *quick.gain] == pytest.approx([0.5] * 3 + [4] * 3 + [2] * 3)
    assert slow.tokens_per_second == pytest.approx((24 / 640, 1 / 32, 1 / 16))
    assert (quick.by_quarter, quick.repeated) == ([4] * 4, 8 / 10)


def test_each_temperature_gets_a_plain_arm():
    _, arms = expand({"temperature": [0, 1], "arms": [{"name": "a", "drafts": [1, 2]}]})
    assert [(arm.generation.temperature, arm.engine.drafter) for arm in arms if arm.name == arm.baseline] == [
        (0, "none"),
        (1, "none"),
    ]
    assert len(arms) == 6


def test_sets_are_pooled_updates_are_spread_and_only_what_varies_is_swept():
    _, arms = expand({"arms": [{"name": "a", "stride": [1, 2], "drafts": 3}]})
    answers = [
        Measurement(
            arm=arm.name, prompts=name, place=0, seconds=s, updates=1, token_ids=[0] * 8, round_sizes=[2] * 4
        )
        for arm in arms
        for name, s in (("x", 1), ("y", 3))
    ]
    rows = figures.summarise(arms, answers, {"a, stride 2": Phases(1, 2, 3, 8)})
    assert (rows[-1].prompts, rows[-1].phases) == ("all", (1, 2, 3, 2))
    assert rows[-1].tokens_per_second == pytest.approx((4, 8 / 3, 8))
    assert (f"{rows[0].tokens_per_second:.0f}", rows[0].flat()["tokens_per_second_low"]) == ("8", None)
    assert list(plots.draw(arms, rows, answers)) == ["acceptance", "speed", "phases", "stride"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"dataset": "gsm"}, "no dataset 'gsm'"), ({"arms": [{"handicap": 1}]}, "handicap cannot")],
)
def test_a_bad_grid_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        expand(given)
