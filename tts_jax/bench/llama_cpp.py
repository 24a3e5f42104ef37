"""llama.cpp's `llama-speculative-simple`, by its own clock, which leaves out loading and prefill."""

import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

from tts_jax.errors import InputError

_DECODED = re.compile(r"decoded +(\d+) tokens in +([\d.]+) seconds")


class LlamaCpp(NamedTuple):
    """`settings` are further arguments of the program, such as its models and its draft length."""

    program: Path
    settings: str

    def decode(self, text: str, temperature: float, max_tokens: int, seed: int) -> tuple[int, float]:
        """Tokens and seconds after `text`, which has been through the chat template."""
        options = {
            **{"--spec-type": "draft-simple", "--prompt": text, "--predict": max_tokens, "--seed": seed},
            **{"--temp": temperature, "--top-k": 0, "--top-p": 1, "--min-p": 0, "--ctx-size": 2048},
            **dict.fromkeys(("--threads", "--threads-draft"), os.cpu_count()),
        }
        arguments = [str(part) for option in options.items() for part in option]
        command = [str(self.program.absolute()), "--no-escape", *arguments, *shlex.split(self.settings)]
        log = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
        if not (found := _DECODED.findall(log)):
            raise InputError(f"{self.program} reported no speed: {log[-400:]}")
        return int(found[-1][0]), float(found[-1][1])
