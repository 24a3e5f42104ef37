"""The Python examples of the manual, run on tiny models in place of the ones that they name."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_examples_run(target, drafter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    code = "\n".join(blocks).replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", str(target))
    names = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(drafter)), names)
    assert len(names["results"]) == 2
    assert names["out"].mask[:, 0].all()
    assert names["kept"].mean() - 1 == pytest.approx(2.28, abs=0.05)
