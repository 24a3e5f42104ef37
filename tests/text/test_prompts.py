import csv
import datetime
import io
import json
import subprocess
import sys

import hypothesis
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import strategies as st

from tts_jax import InputError
from tts_jax.text import limits
from tts_jax.text.prompts import read_prompts


@pytest.fixture
def read(tmp_path):
    def written(contents, name="p", field=None):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_prompts(tmp_path / name, field)

    return written


def table(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([rows[0], *map(dict.values, rows)])
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in rows),
    "a.json": lambda rows: json.dumps(rows, indent=2),
    "packed": json.dumps,
    "a.csv": lambda rows: table(rows, ","),
    "excel.CSV": lambda rows: "My prompts, in full;\n;\n" + table(rows, ";") + ";\n",
    "a.tsv": lambda rows: table(rows, "\t"),
    "excel.txt": lambda rows: table(rows, "\t"),
}
TEXTS = st.text(st.sampled_from("ab é世🙂,;\t\n\"'\\{[=\u2028\x85"), min_size=1).filter(str.strip)


@hypothesis.settings(max_examples=150, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    prompts=st.lists(TEXTS, min_size=1, max_size=4),
    name=st.sampled_from([*WRITERS, "a.parquet"]),
    column=st.sampled_from(["prompt", "Question", "PROBLEM", "text", "instruction"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_any_prompts_survive_any_format(prompts, name, column, encoding, newline, read):
    rows = [{"ID": f"n{place}", column: prompt} for place, prompt in enumerate(prompts)]
    data = WRITERS[name](rows).replace("\n", newline).encode(encoding) if name in WRITERS else parquet(rows)
    assert [(each.id, each.prompt) for each in read(data, name)] == [tuple(row.values()) for row in rows]


@hypothesis.settings(max_examples=300, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    parts=st.lists(
        st.sampled_from([*'{}[]":,;\t\n\r\0 1', "prompt", '"turns"', '"prompt"', "null", '"from"'])
    ),
    name=st.sampled_from(["a.jsonl", "a.csv", "a.txt", "a.parquet"]),
)
def test_any_file_gives_prompts_or_an_error_that_names_it(parts, name, read):
    try:
        origins = [record.origin for record in read("".join(parts), name)]
    except InputError as error:
        origins = [str(error)]
    assert origins
    assert all(name in origin for origin in origins)


USER, REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
SHARED = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]


@pytest.mark.parametrize(
    ("row", "prompt", "later_turns", "fields"),
    [
        ({"prompt": "a", "question": "q", "messages": None}, "a", (), {"question": "q", "messages": None}),
        ({"Messages": [USER]}, [USER], (), {}),
        ({"turns": ["a", "b"], "category": 1}, "a", ("b",), {"category": 1}),
        ({"conversations": SHARED * 2}, [USER, REPLY, USER], (), {"reference": "b"}),
        ({"instruction": "a", "input": "b", "text": "all"}, "a\n\nb", (), {"text": "all"}),
        ({"instruction": "a", "input": ""}, "a", (), {}),
        ("a", "a", (), {}),
    ],
)
def test_each_layout_of_record(row, prompt, later_turns, fields, read):
    (record,) = read(json.dumps([row]))
    assert (record.prompt, record.later_turns, record.fields) == (prompt, later_turns, fields)


@pytest.mark.parametrize(
    ("name", "contents", "prompts"),
    [
        ("a.txt", '\ufeff[INST] a, "b"\r\n\r\ntext\r\n', ['[INST] a, "b"', "text"]),
        ("a.csv", 'Title\nPrompt\none, two\n\n"three\nfour"', ["one, two", "three\nfour"]),
        ("a.csv", 'id, prompt\n1, "a, b"', ["a, b"]),
        ("a.txt", "Define word, text, and page\nb, c, d", ["Define word, text, and page", "b, c, d"]),
        ("a.csv", "sep=;\n;prompt;;\n0;a, b;;\n", ["a, b"]),
        ("a.csv", 'turns,x\n"[""a"", ""b""]",1', ["a"]),
    ],
)
def test_plain_text_and_odd_tables(name, contents, prompts, read):
    assert [record.prompt for record in read(contents, name)] == prompts


def test_options_and_other_fields(read):
    (record,) = read("Q;Temperature;seed;gold\na;0,5;;4", "a.csv", field="q")
    assert (record.options, record.fields) == ({"temperature": "0.5"}, {"gold": "4"})
    (record,) = read(parquet([{"prompt": "a", "day": datetime.date(2020, 1, 2), "score": float("nan")}]))
    assert record.fields == {"day": "2020-01-02", "score": None}


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("p", "", "holds no prompts"),
        ("p", '{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        ("p", '[{"prompt": "a"}\n{"prompt": "b"}]', "line 2, record 2: not JSON"),
        ("p", '["a"]\n["b"]', "line 2: not JSON"),
        ("p", '{"prompt": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "line 1: .*limit of 100 levels"),
        ("p.jsonl", "5", "line 1: not a JSON object"),
        ("p", '{"query": "a"}', "no 'prompt' or 'messages'.*query.*--prompt-field"),
        ("p", '{"prompt": "a", "messages": []}', "both 'prompt' and 'messages'"),
        ("p", '{"question": "a", "problem": "b"}', "both 'question' and 'problem'"),
        ("p.csv", "prompt\ncafé".encode("cp1252"), "line 2: not UTF-8"),
        ("p.csv", "one,1\ntwo,2\ntext,3", "line 1: found no header"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,c, d', "line 4: its 3 cells"),
        ("p.csv", "prompt,id\na\nb,1", "line 2: its 1 cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b', "line 2: unexpected end"),
        ("p.csv", "id,prompt\n1,", "line 2: its 'prompt' is empty"),
        ("p.csv", "prompt,prompt\na,b", "line 1: two columns"),
        ("p.parquet", "prompt", "not Parquet"),
    ],
    ids=range(17),
)
def test_faults_are_named(name, contents, cause, read):
    with pytest.raises(InputError, match=cause):
        read(contents, name)


def test_the_limit_is_on_a_record_and_not_on_a_line_or_a_file(read, monkeypatch):
    monkeypatch.setattr(limits, "LONGEST_RECORD", 64)
    assert len(read(json.dumps([{"prompt": "a" * size} for size in range(50)]))) == 50
    for contents in [json.dumps([{"prompt": "a" * size}]) for size in (53, 500)] + ["a" * 65]:
        with pytest.raises(InputError, match=r"line 1.*limit of 64"):
            read(contents)


REFUSE = """
import pathlib, sys
from tts_jax.text.prompts import InputError, read_prompts
for name in sys.argv[1:]:
    try:
        read_prompts(pathlib.Path(name))
    except InputError as error:
        print(error)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_huge_records_are_refused_in_little_memory(tmp_path):
    (tmp_path / "long").write_text('{"prompt": "🙂' + "a" * 200_000_000 + '"}', encoding="utf-8")
    (tmp_path / "deep").write_text('{"prompt": ' + "[" * 100_000 + "]" * 100_000 + "}")
    done = subprocess.run(
        [sys.executable, "-c", REFUSE, "long", "deep"], cwd=tmp_path, capture_output=True, text=True
    )
    (tmp_path / "long").unlink()
    long, deep, kibibytes = done.stdout.splitlines()
    assert "long, line 1: the record is over the limit" in long
    assert "deep, line 1: the record is nested" in deep
    assert int(kibibytes) < 2 * 2**20
