import pytest

from tts_jax import InputError
from tts_jax.text.prompts import read_prompts

CLEAN = '{"id": "a", "prompt": "x\u2028y", "gold": 4}\n{"messages": [], "temperature": 0}\n'


@pytest.mark.parametrize("saved", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n\r\n"), CLEAN.strip()])
def test_files_as_editors_save_them(saved, tmp_path):
    (tmp_path / "p").write_bytes(saved.encode())
    records = [(r.id, r.prompt, r.fields, r.options) for r in read_prompts(tmp_path / "p")]
    assert records == [("a", "x\u2028y", {"gold": 4}, {}), (None, [], {}, {"temperature": 0})]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        (b"[" * 100_000, "line 1: not JSON"),
        (b'["a"]', "line 1: not a JSON object"),
        (b'{"question": "a"}', "no 'prompt' or 'messages'.*question.*--prompt-field"),
        (b'{"prompt": "a", "messages": []}', "both 'prompt' and 'messages'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(7),
)
def test_faults_are_named(contents, cause, tmp_path):
    (tmp_path / "p").write_bytes(contents)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / "p")
