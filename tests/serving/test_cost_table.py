import contextlib
import json

import pytest

import tts_jax
from tts_jax.serving import cost_table
from tts_jax.serving.worker import Worker

pytestmark = pytest.mark.measures


@pytest.fixture(scope="module")
def shown():
    return []


@pytest.fixture(scope="module")
def engine(target, drafter, shown):
    @contextlib.contextmanager
    def progress(description):
        shown.append(description)
        yield lambda fraction: None

    return tts_jax.load(target, drafter=drafter, progress=progress)


@pytest.fixture
def measures(engine, shown, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(prompt="hi", **options):
        shown.clear()
        result = engine.generate(prompt, **{"seed": 0, "max_tokens": 40, **options})
        return any("Measuring" in line for line in shown), result.token_ids

    return run


@pytest.mark.full
def test_costs_are_measured_once_and_a_seed_then_repeats(measures):
    measured, text = measures()
    assert measured
    assert measures() == (False, text)


@pytest.mark.full
def test_each_rule_and_each_set_of_filters_has_its_own_costs(measures, engine, tmp_path):
    measures(max_tokens=1)
    assert [measures(max_tokens=1, top_p=value)[0] for value in (0.9, 0.8)] == [True, False]
    engine.replace(verify="coupled").generate("hi", max_tokens=1)
    assert len([*tmp_path.glob("tts-jax/costs/*")]) == 3


def test_a_long_prompt_has_costs_measured_on_a_text_as_long(measures, monkeypatch):
    monkeypatch.setattr(cost_table, "_LENGTHS", (1, 200))
    measures(max_tokens=1)
    held, rounds = [], Worker.rounds

    def spy(self, *arguments):
        held.append(min(int(cache.lengths[0]) for cache in (self.state.cache, self.state.drafter.cache)))
        return rounds(self, *arguments)

    monkeypatch.setattr(Worker, "rounds", spy)
    assert [measures(letter * size, max_tokens=1)[0] for letter, size in (("a", 300), ("b", 400))] == [1, 0]
    assert min(held) == 199
    assert max(held[:3]) > 199, "the rows were running"


def edited(**changes):
    return lambda text: json.dumps({**json.loads(text), **changes})


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * 100,
        lambda text: json.dumps(
            {**json.loads(text), "seconds": dict.fromkeys(json.loads(text)["seconds"], (-1, 0))}
        ),
        edited(software={"jax": "0.1"}),
        edited(capacity=512),
    ],
    ids=["cut", "zeroed", "negative", "stale", "unknown"],
)
def test_a_damaged_or_stale_table_is_measured_again(damage, measures, tmp_path):
    measures(max_tokens=1)
    (path,) = tmp_path.glob("tts-jax/costs/*")
    path.write_text(damage(path.read_text()))
    assert [measures(max_tokens=1)[0] for _ in range(2)] == [True, False]


def test_a_cache_folder_that_cannot_be_written_stops_nothing(measures, tmp_path):
    (tmp_path / "tts-jax").write_text("a file, where a folder should be")
    assert measures()[0]
