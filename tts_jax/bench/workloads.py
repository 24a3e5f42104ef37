"""Files of prompts, long answers and conversations, timed whole."""

import functools
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tts_jax.api import Engine
from tts_jax.bench import stand_ins
from tts_jax.bench.timing import COMMAND, Rows
from tts_jax.options import GenerationOptions
from tts_jax.text.prompts import Record

_TINY = {
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 65_536,
}


def beside_transformers(
    engine: Engine, records: Sequence[Record], max_tokens: int, batch_sizes: Sequence[int]
) -> Rows:
    """Greedy, from prompts to answers. Weights are loaded, and programs compiled, beforehand."""
    from tts_jax.bench import peer  # Only this benchmark needs PyTorch.

    prompts = [record.prompt for record in records]

    def ours(each: Engine) -> tuple[int, float]:
        running = each.begin()
        started, compiled = time.perf_counter(), each.setup.programs.compile_seconds
        requests = each.prepare(records, GenerationOptions(temperature=0, max_tokens=max_tokens))
        tokens = sum(result.stats.tokens for news in running.progress(requests) for result in news.ended)
        return tokens, time.perf_counter() - started - (each.setup.programs.compile_seconds - compiled)

    arms: dict[str, Callable[[], tuple[int, float]]] = {
        "tts-jax": functools.partial(ours, engine),
        "tts-jax, plain": functools.partial(ours, engine.replace(drafter="none")),
    }
    for size in batch_sizes:
        arms[f"transformers, batches of {size}"] = functools.partial(
            peer.in_batches, engine.options.model, prompts, max_tokens, size
        )
    for name, arm in arms.items():
        tokens, seconds = arm()
        yield {"arm": name, "tokens": tokens, "seconds": seconds, "tokens/s": tokens / seconds}


def growth(counts: Sequence[int], lengths: Sequence[int]) -> Rows:
    """The whole command on a tiny random model: for many prompts, and then for one long answer, adapting."""
    with tempfile.TemporaryDirectory() as scratch:
        model = stand_ins.write_random(Path(scratch, "model"), _TINY)
        for count in counts:
            (prompts := Path(scratch, "prompts.txt")).write_text(
                "".join(f"Prompt {n}\n" for n in range(count))
            )
            yield {"work": f"{count} prompts"} | _command(
                "--model", model, "--prompts", prompts, "--max-tokens", 16
            )
        for length in lengths:
            adapting = ("--drafter", model, "--adapt", "on", "--drafts", 1, "--draft-length", 4)
            yield {"work": f"{length} tokens"} | _command(
                "hi", "--model", model, *adapting, "--max-tokens", length
            )


def chat_turns(engine: Engine, records: Sequence[Record], max_tokens: int) -> Rows:
    """The wait for each turn's first text, with compilation apart."""
    chat, programs = engine.chat(max_tokens=max_tokens, seed=0), engine.setup.programs
    for turn, record in enumerate(records, start=1):
        started, pieces = programs.clock(), chat.stream(record.prompt)
        next(pieces)
        waited = programs.clock() - started
        list(pieces)
        yield {
            "turn": turn,
            "prompt tokens": chat.results[-1].stats.prompt_tokens,
            "seconds to first text": waited,
        }


def _command(*arguments: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        command = [
            COMMAND,
            "generate",
            *arguments,
            "--output",
            Path(scratch, "out"),
        ]
        started, process = time.perf_counter(), subprocess.Popen(list(map(str, command)), stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, _ = time.perf_counter() - started, log.seek(0)
        if status:
            raise RuntimeError(log.read())
        programs = re.findall(r"Compiling (?:rounds|plain)", log.read())
    return {"seconds": seconds, "peak MiB": usage.ru_maxrss // 1024, "decoding programs": len(programs)}
