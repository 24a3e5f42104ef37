"""Which drafter `auto` chooses. No test here reaches the Hub."""

import json
import shutil

import pytest

import tts_jax
from benchmarks import shapes
from tests.support import authors, tiny
from tts_jax.loading import defaults, originals
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.pair import Pair
from tts_jax.options import EngineOptions

QWEN3 = shapes.QWEN3_8B | {"eos_token_id": 151_645}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
LLAMA = QWEN3 | {"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 128_256, "rope_theta": 5e5}


def test_every_target_with_a_partner_can_be_recognised():
    assert originals.ORIGINALS.keys() == defaults.PARTNERS.keys()


@pytest.mark.parametrize(
    ("name", "config", "original"),
    [
        ("Qwen3-8B-FP8", QWEN3 | FP8, "qwen/qwen3-8b"),
        ("checkpoint-500", QWEN3, "qwen/qwen3-8b"),
        ("Qwen3-8B-Base", QWEN3 | {"eos_token_id": 151_643}, None),
        ("Qwen3-8B-pruned", QWEN3 | {"num_hidden_layers": 30}, None),
        ("Qwen3-4B-Instruct-2507", QWEN3 | {"hidden_size": 2560, "rope_theta": 5e6}, None),
        ("Meta-Llama-3___1-8B-Instruct", LLAMA, "meta-llama/llama-3.1-8b-instruct"),
        ("llama", LLAMA | {"eos_token_id": [128_001, 128_008, 128_009]}, "meta-llama/llama-3.1-8b-instruct"),
        ("Meta-Llama-3-8B-Instruct", LLAMA | {"eos_token_id": 128_009}, None),
        (
            "DeepSeek-R1-Distill-Llama-8B",
            LLAMA | {"eos_token_id": [128_001, 128_008]},
            "deepseek-ai/deepseek-r1-distill-llama-8b",
        ),
        ("models--Qwen--Qwen3.6-35B-A3B/snapshots/abc", shapes.QWEN35_35B, "qwen/qwen3.6-35b-a3b"),
        ("Qwen3.5-35B-A3B", shapes.QWEN35_35B, "qwen/qwen3.5-35b-a3b"),
        ("either", shapes.QWEN35_35B, None),
    ],
    ids=range(12),
)
def test_a_copy_is_recognised_by_its_config_and_its_name(name, config, original, tmp_path, monkeypatch):
    (tmp_path / name).mkdir(parents=True)
    (tmp_path / name / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path / name)
    assert originals.original_of(Checkpoint(".")) == original


@pytest.fixture
def paired(monkeypatch):
    """Makes every tiny model a copy of one whose partner is the given folder."""

    def pair(target, partner, **options):
        config = Checkpoint(str(target)).model.config
        original = originals.Original((32, config.num_hidden_layers, 256), 1e4, tiny.END)
        monkeypatch.setitem(originals.ORIGINALS, "org/tiny", original)
        monkeypatch.setitem(defaults.PARTNERS, "org/tiny", str(partner))
        return Pair(EngineOptions(model=str(target), **options), {}, on_cpu=True)

    return pair


def test_a_partner_that_cannot_serve_gives_way(paired, target, drafter, hybrid, tmp_path, caplog):
    assert (paired(target, drafter).drafter_name, caplog.text) == (str(drafter), "")
    bare = shutil.copytree(drafter, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    foreign = tiny.save(tiny.model(), tmp_path / "foreign", tiny.tokenizer(order=range(252, -1, -1)))
    for partner, cause in [(bare, "no model.safetensors"), (foreign, "another tokenizer")]:
        assert paired(target, partner).drafter_name == "memory"
        assert f"memory in place of {partner}" in caplog.messages[-1]
        assert cause in caplog.messages[-1]
    assert paired(hybrid.folder, bare).drafter_name == "mtp"
    for options in ({"adapt": "on"}, {"drafter": str(tmp_path / "gone")}):
        with pytest.raises(tts_jax.CheckpointError, match="gone is not a folder"):
            paired(target, tmp_path / "gone", **options)


def test_a_partner_gives_way_to_options_that_it_cannot_obey(paired, tmp_path):
    deep, partner = tiny.save(authors.TARGET, tmp_path / "deep"), authors.DRAFTERS["dflash"]().save(tmp_path)
    assert paired(deep, partner, draft_length=4).drafter_name == str(partner)
    assert paired(deep, partner, draft_length=9).drafter_name == "memory"


def test_pard_needs_no_tokenizer_of_its_own(target, tmp_path):
    (authors.DRAFTERS["pard"]().save(tmp_path) / "tokenizer.json").unlink()
    Pair(EngineOptions(model=str(target), drafter=str(tmp_path)), {}, on_cpu=True).require_same_tokens()
