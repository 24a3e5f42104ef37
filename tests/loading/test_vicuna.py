import json

import jax.numpy as jnp
import sentencepiece
import torch

import tts_jax
from tests.support import reference, tiny
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions

PROMPT = "USER: Say  hello, 世界!\nASSISTANT:"


def test_bin_shards_with_sentencepiece_and_no_template(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["USER: Say hello to the world. ASSISTANT: Hello there, world!"] * 9),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    words = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokens = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "add_bos_token": True,
        "legacy": False,
    }
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", **tokens})
    )

    built = tiny.model(vocab_size=300, bos_token_id=1, eos_token_id=2).half().float()
    built.config.save_pretrained(tmp_path)
    files = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(built.state_dict())}
    for file in set(files.values()):
        torch.save(
            {name: x.half() for name, x in built.state_dict().items() if files[name] == file}, tmp_path / file
        )
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))

    engine, prompt = tts_jax.load(tmp_path, drafter="none", dtype="float32"), [1, *words.encode(PROMPT)]
    assert engine.weights.target["lm_head.weight"].dtype == jnp.float32
    assert engine.prepare([Record(PROMPT)], GenerationOptions())[0].tokens.tolist() == prompt
    for text, ids in [(" hello", [1, *words.encode(" hello")]), ("<s>", [1])]:
        assert engine.prepare([Record(text)], GenerationOptions())[0].tokens.tolist() == ids
    reference.assert_greedy(built, prompt, engine.generate(PROMPT, temperature=0, max_tokens=20).token_ids)
