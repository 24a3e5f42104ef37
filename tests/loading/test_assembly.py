import jax.numpy as jnp
import pytest

import tts_jax
from benchmarks import shapes
from tests.support import reference, tiny
from tts_jax.adapt import losses
from tts_jax.bench import stand_ins
from tts_jax.drafters.base import Shape
from tts_jax.loading.assembly import decoder_for, menu_for
from tts_jax.loading.defaults import DeviceDefaults, cpu_free_rows, for_device
from tts_jax.loading.footprint import Budget
from tts_jax.loading.pair import Pair
from tts_jax.ops import Quantised
from tts_jax.ops.cpu import machines
from tts_jax.options import EngineOptions, MeshShape
from tts_jax.planning.planner import Planner

DEVICE = DeviceDefaults(shapes=(Shape(1, 3, 3, 0.2), Shape(4, 15, 15, 0.2)))


def assembled(**options):
    model = reference.in_memory(tiny.model())[0]
    options, drafter = EngineOptions(**options), tts_jax.ModelDrafter(model)
    menu = menu_for(options, DEVICE, drafter, rows=1)
    return decoder_for(options, menu, model, drafter, saved=None), menu


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"drafts": 3, "draft_length": 8}, [Shape(3, 8, 24)]),
        ({"draft_length": 7}, [Shape(2, 7, 14), Shape(1, 7, 7)]),
        ({"draft_length": 20}, [Shape(1, 20, 20)]),
        ({"drafts": 1}, [Shape(1, 15, 15, 0.2), Shape(1, 3, 3, 0.2)]),
        ({"drafts": 8}, [Shape(8, 15, 30, 0.2), Shape(8, 3, 24, 0.2)]),
        ({"verify": "gbv"}, [Shape(1, 8, 8)]),
    ],
)
def test_a_given_k_or_l_is_obeyed_in_every_round(options, expected):
    decoder, menu = assembled(**options)
    assert (decoder.shape, list(menu.shapes), menu.plain) == (expected[0], expected, False)


def test_by_default_all_is_left_to_the_planner():
    _, menu = assembled()
    assert (menu.shapes, menu.plain, menu.adapt) == (DEVICE.shapes[::-1], True, "auto")


def test_gbv_keeps_the_drafter_frozen():
    assert assembled(verify="gbv")[0].learner is None
    for options, cause in [({"adapt": "on"}, "frozen"), ({"drafts": 2}, "one draft")]:
        with pytest.raises(tts_jax.InputError, match=cause):
            assembled(verify="gbv", **options)


def test_options_reach_the_learner():
    choices = {
        "scope": "request",
        "timing": "pipelined",
        "loss": "acceptance",
        "proximity": 0.2,
        "depth_decay": 0.5,
        "rounds": "latest",
    }
    decoder, _ = assembled(
        stride=9, lora_rank=4, **{f"adapt_{name}": value for name, value in choices.items()}
    )
    expected = (tts_jax.LoRA(4, 8.0), losses.acceptance, 0.2, 0.5, "request", True, True)
    assert decoder.learner == tts_jax.Learner(decoder.learner.optimizer, *expected, decoder.drafter.packing)
    assert decoder.stride == 9
    assert assembled(adapt="off")[0].learner is None


def test_a_drafter_is_quantised_unless_its_adapter_could_be_saved(target, drafter):
    frozen = tts_jax.load(target, drafter=drafter, dtype="bfloat16")
    assert isinstance(frozen.weights.drafter["lm_head.weight"], Quantised)
    assert frozen.weights.target["lm_head.weight"].dtype == jnp.bfloat16
    assert frozen.replace(adapt="on").weights.drafter["lm_head.weight"].dtype == jnp.bfloat16
    with pytest.raises(tts_jax.InputError, match="full weights"):
        frozen.replace(adapt_weights="full", int8_drafter=True)


@pytest.mark.parametrize(
    ("machine", "cores", "int8", "nodes"),
    [
        ("avx512_bf16", 2, False, 15),
        ("avx512_bf16", 2, True, 7),
        ("avx512_bf16", 16, False, 31),
        ("avx2", 1, True, 3),
    ],
)
def test_a_cpu_is_offered_the_trees_that_it_can_afford(monkeypatch, machine, cores, int8, nodes):
    monkeypatch.setattr(machines, "chosen", lambda: next(x for x in machines.MACHINES if x.name == machine))
    monkeypatch.setattr("tts_jax.loading.defaults.cpu_free_rows", cpu_free_rows)
    monkeypatch.setattr(machines, "usable_cores", lambda: cores)
    assert for_device("bfloat16", True, int8, sparse=False).shapes[-1].nodes == nodes


@pytest.mark.estimates
@pytest.mark.parametrize(
    ("options", "on_cpu", "rows", "drafts"),
    [({}, True, 1, True), ({}, True, 64, False), ({"drafts": 2}, True, 64, True), ({}, False, 32, True)],
)
def test_a_cpu_drafts_for_a_large_batch_only_if_it_is_told_to(tmp_path, options, on_cpu, rows, drafts):
    target = stand_ins.describe(tmp_path, shapes.QWEN3_8B)
    pair = Pair(EngineOptions(model=target, **options), {}, on_cpu=on_cpu, fetches=False)
    planner = Planner(pair.menu)
    planner.open(rows, Budget(pair, MeshShape(), 0).estimates._replace(rows=rows), tokens=100)
    assert any(work.shape for work in planner.needs(rows).works) == drafts
