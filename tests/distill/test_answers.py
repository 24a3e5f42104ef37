import math

import jax
import numpy as np
import pytest

import tts_jax
from tests.support import tiny
from tts_jax.distill import texts
from tts_jax.distill.answers import Writer
from tts_jax.distill.labels import LabelStore, Teacher
from tts_jax.jobs.prompts import Record
from tts_jax.options import DistillOptions

OPTIONS = DistillOptions(kind="dflash", output="out", length=64, answers=5, temperature=0)


@pytest.fixture(scope="module")
def engine(target):
    return tts_jax.load(target, drafter="none", batch_size=2)


def teacher_of(engine):
    return Teacher(engine.pair.target.language_model, taps=(1, 2))


def written(engine, records, options=OPTIONS, deadline=math.inf):
    requests = records and texts.requests_for(engine, records, options)
    return list(Writer(engine, requests, options).write(teacher_of(engine), 0, deadline))


@pytest.mark.parametrize("recurrent", [False, pytest.param(True, marks=pytest.mark.full)])
def test_labels_from_writing_are_those_of_reading_the_text(recurrent, engine, tmp_path):
    """Rows are used again, and keep the start that their texts share."""
    if recurrent:
        engine = tts_jax.load(tiny.save(tiny.model("qwen3_5_text"), tmp_path), drafter="none", batch_size=2)
    store = LabelStore(teacher_of(engine), engine.weights.target, OPTIONS.length, room=0)
    answers = written(engine, [Record("ab"), Record("acd"), Record("e", options={"max_tokens": 3})])
    assert len(answers) == 5
    for text, labels in answers:
        read = jax.tree.map(lambda x, text=text: x[: len(text.tokens)], store.padded(text.tokens))
        np.testing.assert_allclose(labels.features, read.features, atol=1e-3)
        np.testing.assert_allclose(labels.target.probs, read.target.probs, atol=1e-4)
        assert (
            text.tokens[text.prompt_tokens :] == read.target.tokens[text.prompt_tokens - 1 : -1, 0].tolist()
        )


def test_later_turns_end_at_the_length_and_one_with_no_room_gives_no_text(engine):
    record = Record("a", later_turns=("b", "c"), options={"max_tokens": 8, "top_logprobs": 1})
    once = OPTIONS.model_copy(update={"answers": 1, "length": 256})
    first, second, _ = (text for text, _ in written(engine, [record], once))
    length = second.prompt_tokens + 2
    cut = [text.tokens for text, _ in written(engine, [record], once.model_copy(update={"length": length}))]
    assert cut == [first.tokens, second.tokens[:length]]


def test_a_deadline_that_has_passed_leaves_a_short_text_in_each_row(engine):
    answers = written(engine, [Record("a")], deadline=0)
    assert [len(text.tokens) - text.prompt_tokens for text, _ in answers] == [8, 8]


def test_the_targets_own_prompts_begin_in_many_ways(engine):
    start = len(engine.tokenizer.around_a_prompt()[0])
    openings = [bytes(text.tokens[start : start + 3]) for text, _ in written(engine, None)]
    assert len(set(openings)) > 2
    assert all(opening.isascii() and opening[:1].isupper() for opening in openings)


def test_the_store_reads_again_only_what_it_has_no_room_for(engine, monkeypatch):
    reads, read = [], Teacher.read
    monkeypatch.setattr(Teacher, "read", lambda *given: reads.append(given[2][0, 0]) or read(*given))
    # A token has 64 features, 64 ids and 65 probabilities.
    store = LabelStore(teacher_of(engine), engine.weights.target, OPTIONS.length, room=5 * 193 * 4)
    for tokens in ([1, 1, 1], [2, 2, 2], [3, 3]) * 2:
        store.padded(tokens)
    assert reads == [1, 2, 3, 2]
