"""Each kind must learn one short text almost perfectly, or its training and its drafting disagree."""

import math

import numpy as np
import pytest

import tts_jax
from tests.support import tiny
from tts_jax.adapt.learner import fresh_adapter
from tts_jax.bench import stand_ins
from tts_jax.distill import students
from tts_jax.distill.labels import LabelStore, Teacher
from tts_jax.distill.lessons import Lessons
from tts_jax.distill.texts import Text
from tts_jax.distill.training import Trainer
from tts_jax.distill.workspace import FORMAT_VERSION
from tts_jax.drafters.base import Weights
from tts_jax.drafters.kinds import drafter_for, recognise
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.options import DistillOptions
from tts_jax.system.progress import silent

pytestmark = pytest.mark.full

ASKED = {"raw": True, "max_tokens": 32, "temperature": 0, "ignore_eos": True}
SHAPE = {"drafts": 1, "draft_length": 3, "batch_size": 1}
# Eight rounds are the fewest possible.
ROUNDS = 9


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It is nearly sure of each token, which depends on all the earlier ones."""
    built = tiny.model(num_hidden_layers=4)
    built.lm_head.weight.mul_(3)
    return str(tiny.save(built, tmp_path_factory.mktemp("teacher")))


def rounds(engine):
    result = engine.generate("once", **ASKED)
    assert len(set(result.token_ids)) > 20
    return result.stats.rounds


def student_config(kind, target):
    options = DistillOptions(kind=kind, output="out", draft_length=3)
    return students.student_config(options, target, target, mask=0)


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "pard", "model"])
def test_offline(kind, teacher):
    """The estimate drafts as adaptation does, which is not how EAGLE-3 and a language model are trained."""
    target, text = Checkpoint(teacher), Text(list(b"the cat sat on the mat at ten"), prompt_tokens=2)
    student, tensors = recognise(student_config(kind, target)), target.tensors("float32", silent, None)
    trainer = Trainer(drafter_for(target.language_model, student), 3, FORMAT_VERSION)
    store = LabelStore(Teacher(target.language_model, trainer.drafter.taps), tensors, 32, math.inf)
    options = DistillOptions(kind=kind, output="out", length=32, roots=16)
    lessons = Lessons([text] * 2, store, options, FORMAT_VERSION)
    start = students.starting_tensors(
        student, target.model, tensors, [text.tokens], lessons.feature_sizes(), 0
    )
    weights = Weights(tensors, start)
    adapter = fresh_adapter(weights, learner=trainer.learner, batch=1)

    # Every draft of the exam lies within the text, so 4 is perfect.
    exam = lessons.taught(0)._replace(roots=np.arange(1, len(text.tokens) - 2)[None])
    assert trainer.acceptance_length(weights, adapter, exam) < 2
    for step, rate in enumerate(np.linspace(1e-2, 0, 400, dtype=np.float32)):
        adapter, _ = trainer.step(weights, adapter, lessons.taught(step), rate)
    assert trainer.acceptance_length(weights, adapter, exam) > 3.7


# Any other kind can be named here, at over a minute each.
@pytest.mark.parametrize("kind", ["eagle3"])
def test_online(kind, teacher, tmp_path):
    stand_ins.write_random(tmp_path / "out", student_config(kind, Checkpoint(teacher)))
    tiny.tokenizer().save_pretrained(tmp_path / "out")
    engine = tts_jax.load(teacher, drafter=str(tmp_path / "out"), adapt="on", learning_rate=3e-3, **SHAPE)
    assert rounds(engine) > 25
    assert any(rounds(engine) <= ROUNDS for _ in range(300))
