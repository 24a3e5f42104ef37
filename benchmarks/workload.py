"""A file of prompts, beside batches in transformers."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import processes, tables
from benchmarks.tables import PeerDtype, Positive, Rows
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.jobs.prompts import read_prompts


def measure(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    prompts: Path = OWN_PROMPTS,
    max_tokens: Positive = 256,
    batch_size: Annotated[int, typer.Option(min=1, help="For transformers.")] = 32,
    peer_dtype: PeerDtype = "bfloat16",
) -> Rows:
    """Greedy answers to a file of prompts. Each command is timed whole, from its start to its exit."""
    texts = [record.prompt for record in read_prompts(prompts)]
    with processes.prompt_file(texts) as file, processes.empty_cache() as environment:
        ours = processes.generate(
            "--model", model, "--prompts", file, "--temperature", 0, "--max-tokens", max_tokens, "--json"
        )
        commands = {
            f"transformers, batches of {batch_size}": processes.transformers(
                model, file, max_tokens, batch_size, peer_dtype
            ),
            "tts-jax, nothing compiled yet": ours,
            "tts-jax, a later start": ours,
        }
        speeds = []
        for name, command in commands.items():
            done = processes.run(command, environment)
            speeds.append(done.tokens / done.seconds)
            yield {
                "command": name,
                "tokens": done.tokens,
                "seconds": done.seconds,
                "tokens/s": speeds[-1],
                "over transformers": speeds[-1] / speeds[0],
            }


if __name__ == "__main__":
    tables.run(measure)
