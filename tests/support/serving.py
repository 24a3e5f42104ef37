"""Ways to drive and to watch a scheduler."""

import tts_jax
from tests.support import reference, tiny
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions
from tts_jax.serving.submission import in_order

GREEDY = {"temperature": 0, "ignore_eos": True}


def run(engine, records, **options):
    """The results in the order in which they ended, and as they were yielded."""
    ended, submission = [], engine.submit(engine.prepare(records, GenerationOptions(**GREEDY | options)))
    events = in_order(engine.scheduler.follow(submission), ended.append)
    return ended, [event for event in events if isinstance(event, tts_jax.Result)]


def submit(engine, *prompts, salt=None, coupled=False, **options):
    """To the shared batch, with no step taken."""
    requests = engine.prepare([*map(Record, prompts)], GenerationOptions(raw=True, **GREEDY | options))
    return engine.scheduler.submit([each._replace(coupled=coupled) for each in requests], salt=salt)


def finish(engine, submission):
    events = in_order(engine.scheduler.follow(submission))
    return [event for event in events if isinstance(event, tts_jax.Result)]


def assert_greedy(prompts, results, built=None):
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(built or tiny.model(), list(prompt.encode()), result.token_ids)


def rendered(*turns):
    lines = [
        f"{role}:{text}\n" for role, text in zip(["user", "assistant"] * len(turns), turns, strict=False)
    ]
    return [tiny.START, *"".join([*lines, "assistant:"]).encode()]
