import contextlib
import json

import pytest

from tts_jax import InputError
from tts_jax.jobs.results import ResultsFile


def line_for(place):
    return {
        "id": 0,
        "place": place,
        "sample": 0,
        "turn": 0,
        "answer": "",
        "settings": {},
        "run": {"format_version": 2},
    }


def test_two_runs_cannot_begin_one_file_and_another_writer_is_noticed(tmp_path):
    with contextlib.ExitStack() as stack:
        first, second = (ResultsFile(tmp_path / "out", stack) for _ in range(2))
        first.create()
        with pytest.raises(InputError, match="another run is writing"):
            second.create()
        first.add(line_for(1))
        first.add(line_for(0))
        with (tmp_path / "out").open("a") as file:
            file.write("theirs\n")
        kept = (tmp_path / "out").read_bytes()
        for write in (first.sort, lambda: first.add(line_for(2))):
            with pytest.raises(InputError, match="another program has changed"):
                write()
    assert (tmp_path / "out").read_bytes() == kept


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_sorting_keeps_the_mode_and_the_link(mode, tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text(json.dumps(line_for(1)) + "\n")
    real.chmod(mode)
    link.symlink_to(real)
    with contextlib.ExitStack() as stack:
        results = ResultsFile(link, stack)
        results.add(line_for(0))
        results.sort()
    assert [json.loads(line)["place"] for line in real.read_text().splitlines()] == [0, 1]
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, mode)
