"""Each family with another drafter and another rule: in Python, in the server and in `plan`."""

import asyncio
import json
import threading

import pytest
from typer.testing import CliRunner

import tts_jax
from tests.models.test_families import VARIANTS, saved
from tests.server.test_service import Client
from tests.support import reference, tiny
from tts_jax.bench import stand_ins
from tts_jax.cli.main import app
from tts_jax.distill.students import student_config
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.options import DistillOptions, GenerationOptions, ServerOptions
from tts_jax.server import routes
from tts_jax.server.backend import Backend
from tts_jax.server.gate import Gate
from tts_jax.server.service import Service

PROMPT = "".join(map(str, range(35)))
# The rule runs, as it would not at temperature 0, and yet there is only one right answer.
ASKED = {"temperature": 1, "top_k": 1, "max_tokens": 24, "ignore_eos": True}


def drafter_of(kind, family, target, folder):
    """A language model is a noisy copy of the target. The others are random, and shaped by `distill`."""
    if kind == "model":
        return saved(family, folder, noise=0.05, tie_word_embeddings=False)[1]
    if kind in ("ngram", "memory"):
        return kind
    options, checkpoint = DistillOptions(kind=kind, output=str(folder)), Checkpoint(str(target))
    stand_ins.write_random(folder, student_config(options, checkpoint, checkpoint, mask=0))
    tiny.tokenizer().save_pretrained(folder)
    return folder


def served(engine, body):
    service, gate = Service(engine.scheduler), Gate(ServerOptions())
    gate.app = routes.application(Backend(engine, service, GenerationOptions(), max_queue=1))

    async def ask():
        (stepping := threading.Thread(target=service.run, daemon=True)).start()
        try:
            return await asyncio.wait_for(Client(gate, body).whole(), 120)
        finally:
            service.stop()
            await asyncio.to_thread(stepping.join, 60)

    return asyncio.run(ask())


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "kind", "rule"),
    [
        ("qwen2", "pard", "spectr-gbv"),
        ("mistral", "model", "token"),
        ("smollm3", "model", "spectr"),
        ("phi3", "model", "gbv"),
        ("qwen3_next", "ngram", "coupled"),
        ("qwen3_next", "memory", "spectr-gbv"),
        ("gemma3_text", "eagle3", "balanced"),
        ("gpt_oss", "dflash", "spectr-gbv"),
    ],
)
def test_the_text_is_that_of_transformers(family, kind, rule, tmp_path):
    layers = {"num_hidden_layers": 4} if kind in ("eagle3", "dflash") else {}
    built, target = saved(family, tmp_path / "target", tie_word_embeddings=False, **layers)
    drafter = drafter_of(kind, family, target, tmp_path / "drafter")
    shape = {"drafts": 1 if rule == "gbv" else 2, "draft_length": 3, "batch_size": 1}
    shape["adapt"] = "auto" if kind == "memory" else "off"
    engine = tts_jax.load(target, drafter=drafter, verify=rule, **shape)
    result = engine.generate(PROMPT, raw=True, **ASKED)
    reference.assert_greedy(built, list(PROMPT.encode()), result.token_ids)
    assert kind != "model" or result.stats.acceptance_length > 1.5
    assert served(engine, {"prompt": PROMPT, **ASKED})["choices"][0]["text"] == result.text


@pytest.mark.parametrize("family", VARIANTS)
def test_plan_counts_the_weights_that_transformers_has(family, tmp_path):
    built, folder = saved(family, tmp_path)
    flags = ["--model", str(folder), "--drafter", "none", "--dtype", "float32", "--device-memory", "1GB"]
    report = json.loads(CliRunner().invoke(app, ["plan", *flags, "--json"], catch_exceptions=False).stdout)
    assert report["fits"]
    assert report["parts"]["weights"] == 4 * report["parameters"] == 4 * built.num_parameters()
