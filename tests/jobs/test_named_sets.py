"""`datasets` reads a folder named as a repository is in its place, so these need no Hub."""

import json
import sys
import time
import unittest.mock
from pathlib import Path

import httpx2
import pytest

from tts_jax import InputError
from tts_jax.jobs import named_sets
from tts_jax.jobs.named_sets import SETS, read_set

CHOICES = {"Correct Answer": "right", **{f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def publish(repository, split, **configs):
    (folder := Path(repository)).mkdir(parents=True)
    listed = [
        {"config_name": name, "data_files": [{"split": split, "path": f"{name}.jsonl"}]} for name in configs
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(listed)}\n---\n")
    for name, rows in configs.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_rows_are_filtered_and_keep_their_number_and_answer():
    rows = [{"problem": f"p{n}", "answer": str(n), "level": 4 + n % 2} for n in range(9)]
    publish("HuggingFaceH4/MATH-500", "test", default=rows)
    first, second = read_set("math500-level5", limit=2)
    assert (first.id, second.id, second.fields) == (
        "math500-level5/1",
        "math500-level5/3",
        {"reference": "3"},
    )
    assert second.prompt.startswith("p3\nPlease reason")
    assert len(read_set("math500")) == 9


def test_languages_take_turns():
    rows = {
        name: [{"question": f"{name}{n}", "answer_number": n} for n in (0, 1)]
        for name in SETS["mgsm"].configs
    }
    publish("juletxara/mgsm", "test", **rows)
    assert [record.prompt for record in read_set("mgsm")][::11] == ["en0", "en1"]


def test_choices_are_shuffled_the_same_way_every_time():
    publish("Idavidrein/gpqa", "train", gpqa_diamond=[{"Question": f"q{n}", **CHOICES} for n in range(20)])
    records = read_set("gpqa")
    assert {record.prompt.partition(") right")[0][-1] for record in records} == set("ABCD")
    assert records == read_set("gpqa")


def test_turns_and_raw_text():
    publish("HuggingFaceH4/mt_bench_prompts", "train", default=[{"prompt": ["one", "two"]}])
    publish("dvruette/lm1b", "test", default=[{"text": "a b c d ."}])
    (talk,), (sentence,) = read_set("mt-bench"), read_set("lm1b")
    assert (talk.prompt, talk.later_turns) == ("one", ("two",))
    assert (sentence.prompt, sentence.options) == ("a b", {"raw": True})


def test_faults_are_named(monkeypatch):
    with pytest.raises(InputError, match="no dataset 'gsm'; choose from aime24"):
        read_set("gsm")
    publish("openai/gsm8k", "test", main=[{"other": "column"}])
    with pytest.raises(InputError, match=r"openai/gsm8k: KeyError\('question'\)"):
        read_set("gsm8k")
    monkeypatch.setattr("datasets.load_dataset", unittest.mock.Mock(side_effect=httpx2.ReadError("cut")))
    with pytest.raises(InputError, match=r"openai/gsm8k: ReadError\('cut'\)"):
        read_set("gsm8k")
    monkeypatch.setattr("datasets.load_dataset", lambda *names, **options: time.sleep(1))
    monkeypatch.setattr(named_sets, "_SECONDS_TO_OPEN", 0.01)
    with pytest.raises(InputError, match=r"no answer in 0\.01 s"):
        read_set("gsm8k")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"install tts-jax\[datasets\]"):
        read_set("gsm8k")
