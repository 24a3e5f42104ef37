"""How long a user waits before the first token, beside transformers."""

import subprocess
import sys
import time

from tts_jax.api import Engine
from tts_jax.bench import peer
from tts_jax.bench.timing import COMMAND, Rows, median_seconds
from tts_jax.options import GenerationOptions
from tts_jax.text.prompts import Record

_PROMPT = "Why is the sky blue?"
_FIRST_TOKEN = """
import sys, transformers
words = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="bfloat16")
chat = [{"role": "user", "content": sys.argv[2]}]
prompt = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(model.generate(**prompt, max_new_tokens=1)[0, -1], flush=True)
"""


def commands(model: str) -> Rows:
    """A second start, from the command to its first output."""
    arms = {
        "--help": [COMMAND, "generate", "--help"],
        "an error in an option": [COMMAND, "generate", _PROMPT, "--top-k", "-1"],
        "first token": [COMMAND, "generate", _PROMPT, "--model", model],
        "first token, transformers": [sys.executable, "-c", _FIRST_TOKEN, model, _PROMPT],
    }
    for name, command in arms.items():
        yield {"wait": name, "seconds": [_until_output(command) for _ in range(2)][-1]}


def prefill(engine: Engine, length: int) -> Rows:
    ours, theirs = first_tokens(engine, peer.Peer.load(engine.options.model, None, "bfloat16"), length)
    yield {"wait": f"prefill of {length} tokens", "seconds": ours}
    yield {"wait": f"prefill of {length} tokens, transformers", "seconds": theirs}


def first_tokens(engine: Engine, other: peer.Peer, length: int) -> tuple[float, float]:
    """Each one's seconds from a prompt of so many tokens to one more. Ours includes a whole round."""
    (request,) = engine.prepare([Record(_PROMPT)], GenerationOptions(max_tokens=1))
    tokens = request.tokens.repeat(length)[:: len(request.tokens)]
    request = request._replace(tokens=tokens, reach=length + 1)
    ours = median_seconds(lambda: [*engine.begin().answer([request])], repeats=1)
    return ours, median_seconds(lambda: other.decode("plain", tokens.tolist(), 0, 1, 0), repeats=1)


def _until_output(command: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        if not process.stdout.read(1) and "--top-k" not in command:
            raise subprocess.CalledProcessError(process.wait(), command)
        seconds = time.perf_counter() - started
        process.kill()
    return seconds
