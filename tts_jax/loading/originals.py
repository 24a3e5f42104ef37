"""Which well-known model a checkpoint is a copy of, under whatever name it is kept."""

import re
from typing import NamedTuple

from tts_jax.loading.checkpoint import Checkpoint


class Original(NamedTuple):
    """What a copy, a quantised copy and most fine-tunes keep of a model's config.

    Attributes:
        sizes: Its hidden size, its layers and its vocabulary.
        end_token: One that sets it apart from other models of its sizes. With none, only its name does.
    """

    sizes: tuple[int, int, int]
    rope_theta: float
    end_token: int | None = None


ORIGINALS = {
    "huggingfacetb/smollm2-360m-instruct": Original((960, 32, 49_152), 1e5, 2),
    "huggingfacetb/smollm2-1.7b-instruct": Original((2048, 24, 49_152), 1.3e5, 2),
    "meta-llama/llama-3.1-8b-instruct": Original((4096, 32, 128_256), 5e5, 128_008),
    "meta-llama/llama-3.3-70b-instruct": Original((8192, 80, 128_256), 5e5),
    "deepseek-ai/deepseek-r1-distill-llama-8b": Original((4096, 32, 128_256), 5e5),
    "lmsys/vicuna-13b-v1.3": Original((5120, 40, 32_000), 1e4),
    "qwen/qwen3-4b": Original((2560, 36, 151_936), 1e6, 151_645),
    "qwen/qwen3-8b": Original((4096, 36, 151_936), 1e6, 151_645),
    "qwen/qwen3-14b": Original((5120, 40, 151_936), 1e6, 151_645),
    "qwen/qwen3-32b": Original((5120, 64, 151_936), 1e6, 151_645),
    "qwen/qwen3-coder-30b-a3b-instruct": Original((2048, 48, 151_936), 1e7),
    "qwen/qwen3.5-4b": Original((2560, 32, 248_320), 1e7),
    "qwen/qwen3.5-9b": Original((4096, 32, 248_320), 1e7),
    **{f"qwen/qwen3.{minor}-27b": Original((5120, 64, 248_320), 1e7) for minor in (5, 6, 8)},
    **{f"qwen/qwen3.{minor}-35b-a3b": Original((2048, 40, 248_320), 1e7) for minor in (5, 6)},
    "qwen/qwen3.5-122b-a10b": Original((3072, 48, 248_320), 1e7),
    "qwen/qwen3.5-397b-a17b": Original((4096, 60, 248_320), 1e7),
    "openai/gpt-oss-20b": Original((2880, 24, 201_088), 1.5e5, 200_002),
    "openai/gpt-oss-120b": Original((2880, 36, 201_088), 1.5e5, 200_002),
    "qwen/qwen3-coder-next": Original((2048, 48, 151_936), 5e6),
    "qwen/qwen2.5-7b-instruct": Original((3584, 28, 152_064), 1e6),
    "qwen/qwen2.5-14b-instruct": Original((5120, 48, 152_064), 1e6),
    "qwen/qwen2.5-32b-instruct": Original((5120, 64, 152_064), 1e6),
    "qwen/qwen2.5-72b-instruct": Original((8192, 80, 152_064), 1e6),
    "deepseek-ai/deepseek-r1-distill-qwen-7b": Original((3584, 28, 152_064), 1e4),
    "deepseek-ai/deepseek-r1-distill-qwen-14b": Original((5120, 48, 152_064), 1e6),
    "deepseek-ai/deepseek-r1-distill-qwen-32b": Original((5120, 64, 152_064), 1e6),
}
"""By Hub id in lower case."""


def original_of(checkpoint: Checkpoint) -> str | None:
    """Of the models whose config it shares, the one that its name holds, or else that its end tokens show."""
    config, source = checkpoint.model.config, checkpoint.source
    own = (config.hidden_size, config.num_hidden_layers, config.vocab_size), config.rope_parameters.rope_theta
    alike = {name: original for name, original in ORIGINALS.items() if original[:2] == own}
    # The Hub's cache keeps a model's files two folders below its name.
    folder = () if source.commit else source.folder.resolve().parts[-3:]
    names = _letters(" ".join([checkpoint.name, *folder]))
    named = (name for name in alike if re.search(_letters(name.partition("/")[2]) + "(?!base)", names))
    marked = (name for name, original in alike.items() if original.end_token in checkpoint.end_tokens)
    return next(named, None) or next(marked, None)


def _letters(name: str) -> str:
    """Mirrors spell the same name with other punctuation."""
    return re.sub(r"[^a-z0-9/ ]", "", name.lower())
