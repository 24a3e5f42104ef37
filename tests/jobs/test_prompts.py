import csv
import datetime
import gzip
import io
import itertools
import json
import subprocess
import sys

import hypothesis
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import strategies as st

from tts_jax import InputError
from tts_jax.jobs.prompts import read_prompts
from tts_jax.options import GenerationOptions
from tts_jax.text import limits


@pytest.fixture
def said():
    return []


@pytest.fixture
def read(tmp_path, said):
    def written(contents, name="p", field=None):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_prompts(tmp_path / name, field, said.append)

    return written


def table(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([rows[0], *map(dict.values, rows)])
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in rows),
    "a.json": lambda rows: json.dumps(rows, indent=2),
    "packed": json.dumps,
    "a.csv": lambda rows: table(rows, ","),
    "excel.CSV": lambda rows: "My prompts, in full;\n;\n" + table(rows, ";") + ";\n",
    "piped.csv": lambda rows: "sep=|\n" + table(rows, "|"),
    "commas.tsv": lambda rows: table(rows, ","),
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
    packed=st.booleans(),
)
def test_any_prompts_survive_any_format(prompts, name, column, encoding, newline, packed, read):
    rows = [{"ID": f"n{place}", column: prompt} for place, prompt in enumerate(prompts)]
    data = WRITERS[name](rows).replace("\n", newline).encode(encoding) if name in WRITERS else parquet(rows)
    data, name = (gzip.compress(data), f"{name}.gz") if packed else (data, name)
    assert [(each.id, each.prompt) for each in read(data, name)] == [tuple(row.values()) for row in rows]


@hypothesis.settings(max_examples=300, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    parts=st.lists(
        st.sampled_from([*'{}[]":,;\t\n\r\0 1', "prompt", '"turns"', '"prompt"', "null", '"from"'])
    ),
    name=st.sampled_from(["a.jsonl", "a.csv", "a.tsv", "a.txt", "a.parquet", "a.xlsx"]),
)
def test_any_file_gives_prompts_or_an_error_that_names_it(parts, name, read):
    try:
        origins = [record.origin for record in read("".join(parts), name)]
    except InputError as error:
        origins = [str(error)]
    assert origins
    assert all(name in origin for origin in origins)


USER, REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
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
        ({"messages": [USER, REPLY]}, [USER], (), {"reference": "b"}),
        ({"prompt": [USER, {"role": "Model", "content": "b"}]}, [USER], (), {"reference": "b"}),
        ({"conversations": [USER, REPLY]}, [USER], (), {"reference": "b"}),
        ({"conversation": SHARED}, [USER], (), {"reference": "b"}),
        ([USER, REPLY], [USER], (), {"reference": "b"}),
        ({"messages": [USER, CALL | {"content": None}, REPLY]}, [USER], (), {"reference": [CALL, "b"]}),
        (
            {"messages": SHARED, "reference": "mine"},
            [USER],
            (),
            {"reference": "mine", "reference_reply": "b"},
        ),
        ({"messages": [USER, REPLY], "continue_final_message": True}, [USER, REPLY], (), {}),
        ({"messages": [USER, REPLY], "continue_final_message": "FALSE"}, [USER], (), {"reference": "b"}),
        ({"messages": [USER | {"content": [{"type": "text", "text": "a"}]}]}, [USER], (), {}),
        ({"question": "a", "Context": "b"}, "b\n\na", (), {"Context": "b"}),
        ({"instruction": "a", "context": ""}, "a", (), {"context": ""}),
        ({"prompt": "b, so a", "context": ["b", "c"]}, "c\n\nb, so a", (), {"context": ["b", "c"]}),
        ({"prompt": json.dumps([USER])}, json.dumps([USER]), (), {}),
    ],
)
def test_each_layout_of_record(row, prompt, later_turns, fields, read):
    (record,) = read(json.dumps([row]))
    assert (record.prompt, record.later_turns, record.fields) == (prompt, later_turns, fields)


@pytest.mark.parametrize(
    ("name", "contents", "prompts"),
    [
        ("a.txt", '\ufeff[INST] a, "b"\r\n\r\ntext\r\n', ['[INST] a, "b"', "text"]),
        ("a.csv", 'Prompt\none, two\n\n"three\nfour"', ["one, two", "three\nfour"]),
        ("a.csv", 'id, prompt\n1, "a, b"', ["a, b"]),
        ("a.txt", "Define word, text, and page\nb, c, d", ["Define word, text, and page", "b, c, d"]),
        ("a.csv", "sep=;\n;prompt;;\n0;a, b;;\n", ["a, b"]),
        ("a.csv", 'turns,x\n"[""a"", ""b""]",1', ["a"]),
        (
            "a.txt",
            "A poem\nQuestion, answer, repeat\nb, c, d",
            ["A poem", "Question, answer, repeat", "b, c, d"],
        ),
        ("a.txt", "id,prompt,gold answer\n1,a,4", ["a"]),
        ("a.txt", 'prompt\r\n"a, é"\r\nb'.encode("utf-16"), ["a, é", "b"]),
        ("a.csv", "id,prompt\r\n1,What’s a café?\r\n".encode("cp1252"), ["What’s a café?"]),
        ("a.csv", "\ufeffid,prompt\n1,a\n\ufeffid,prompt\n2,b", ["a", "b"]),
        ("a.jsonl", '\ufeff"a"\n\ufeff"b"', ["a", "b"]),
        ("a.csv", "id,prompt,note\n1,a\n2,b,x\n3,c", ["a", "b", "c"]),
        ("a.csv", 'prompt\n"To be" is from?\nb', ['"To be" is from?', "b"]),
        ("a.tsv", 'id\tprompt\n1\t"To be" is from?', ['"To be" is from?']),
        ("a.csv", 'id,prompt\n1,"Dear Bob\nthanks, Ann"', ["Dear Bob\nthanks, Ann"]),
        ("a.tsv", 'id\tprompt\n1\t"if x:\n\ta\n\tb"', ["if x:\n\ta\n\tb"]),
        ("a.csv", table([{"prompt": json.dumps([USER, REPLY])}, {"prompt": [USER]}], ","), [[USER], [USER]]),
        ("a.jsonl", f"{json.dumps([USER])}\n" * 2, [[USER], [USER]]),
        ("a.json", '{"prompts": ["a", {"question": "b"}]}', ["a", "b"]),
        (
            "a.xlsx",
            workbook([["Title"], [], ["id", "Prompt", "x"], [1, "é,\n世"], [2, 7, 1]]),
            ["é,\n世", "7"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_plain_text_and_odd_tables(name, contents, prompts, read):
    assert [record.prompt for record in read(contents, name)] == prompts


def test_options_and_other_fields(read):
    (record,) = read("Q;Temperature;seed;Max Tokens;top-k;gold\na;0,5;;7;2;4", "a.csv", field="q")
    assert (record.options, record.fields) == (
        {"temperature": 0.5, "max_tokens": 7, "top_k": 2},
        {"gold": "4"},
    )
    (record,) = read(parquet([{"prompt": "a", "day": datetime.date(2020, 1, 2), "score": float("nan")}]))
    assert record.fields == {"day": "2020-01-02", "score": None}
    at = pyarrow.array([10**18 + 1], pyarrow.timestamp("ns"))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "at": at}), data := io.BytesIO())
    assert read(data.getvalue())[0].fields == {"at": "2001-09-09 01:46:40.000000001"}


def test_every_option_of_a_request_is_read_alike_from_json_and_from_cells(read):
    sampling = {"temperature": 2, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.5}
    switches = {"ignore_eos": True, "raw": False, "thinking": False, "logprobs": True}
    options = sampling | switches | {"presence_penalty": -1, "seed": 0, "max_tokens": 9, "system": "be"}
    options |= {"frequency_penalty": 0.5, "top_logprobs": 2, "echo": True, "regex": "a, b"}
    options |= {"tool_choice": "auto", "parallel_tool_calls": False}
    tools, schema = [{"type": "function", "function": {"name": "f"}}], {"type": "integer"}
    nested = {"tools": tools, "json_schema": schema, "chat_template_kwargs": {"x": 1}, "logit_bias": {3: 1}}
    row = {
        "prompt": "a",
        "stop": ["x", "y"],
        **options,
        **{name: json.dumps(x) for name, x in nested.items()},
    }
    for contents in (json.dumps(row), table([row], ","), parquet([row])):
        (record,) = read(contents)
        assert (record.options, record.fields) == (options | nested | {"stop": ("x", "y")}, {})
    assert record.options.keys() == GenerationOptions.model_fields.keys()


def test_an_openai_batch(read):
    body = {"model": "m", "messages": [USER], "max_completion_tokens": 5}
    chat = {"custom_id": "r1", "url": "/v1/chat/completions", "body": body}
    plain = {"custom_id": "r2", "url": "/v1/completions", "body": {"prompt": "a"}}
    assert [(x.id, x.prompt, x.options) for x in read(json.dumps([chat, plain]))] == [
        ("r1", [USER], {"max_tokens": 5}),
        ("r2", "a", {"raw": True}),
    ]


def test_one_line_says_how_the_file_was_read(read, said):
    read('Title\nid,question,context,system,gold\n1,"a\né",b,c,d\n'.encode("cp1252"), "a.csv")
    read(workbook([["prompt"], ["a"], ["=A2"]], [["prompt"], ["b"]]))
    read("id,prompt\n1,Plain ASCII needs no word on its encoding")
    assert [line.partition(": ")[2] for line in said] == [
        "1 record; prompt from 'question', 'context'; id from 'id'; obeys 'system'; only copies 'gold'; "
        "read as Windows-1252; line 2 is the header, and what is above it a title; "
        "some quoted cells span lines",
        "1 record; prompt from 'prompt'; the sheet 'Sheet1' is not read; line 1 is the header; "
        "rows with no saved value are skipped",
        "1 record; prompt from 'prompt'; id from 'id'; line 1 is the header",
    ]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("p", "", "holds no prompts"),
        ("p", '{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        ("p", '[{"prompt": "a"}\n{"prompt": "b"}]', "line 2, record 2: not JSON"),
        ("p", '["a"]\n["b"]', "line 1: not a JSON object"),
        ("p", '{"prompt": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "line 1: .*limit of 100 levels"),
        ("p.jsonl", "5", "line 1: not a JSON object"),
        ("p", '{"query": "a"}', "no 'prompt' or 'messages'.*query.*--prompt-field"),
        ("p", '{"prompt": "a", "messages": []}', "both 'prompt' and 'messages'"),
        ("p", '{"question": "a", "problem": "b"}', "both 'question' and 'problem'"),
        ("p.csv", "prompt\nПочему небо голубое?".encode("cp1251"), "line 2: not UTF-8"),
        ("p.csv", "prompt\n天空为什么是蓝色的".encode("gbk"), "line 2: not UTF-8"),
        ("p.csv", "prompt\n空はなぜ青いのですか".encode("cp932"), "line 2: not UTF-8"),
        ("p.csv", "prompt\nWhat’s a café?\n".encode() + b"caf\xe9", "line 3: not UTF-8"),
        ("p.csv", "one,1\ntwo,2", "line 1: found no header"),
        ("p.txt", "id\tquery\n1\ta", "found no header.*--prompt-field"),
        ("p.csv", "Why?\nText\nA poem", "line 2 looks like a header"),
        ("p.csv", "Question\nid,prompt\n1,a", "line 2: the cells do not fit line 1's header"),
        ("p.tsv", 'id\tprompt\n1\t"a\n2\tb 2"\n3\tc', "line 2: a stray quote"),
        ("p.tsv", 'prompt\tgold\n"a\tx\nb\ty\nc"\tz', "line 2: a stray quote"),
        ("p.csv", 'id,prompt\nq9,"a\nq10,b 2"', "line 2: a stray quote"),
        ("p.csv", "prompt,temperature\na,23", "line 2: temperature cannot be 23.*column 'temperature'"),
        ("p.csv", "prompt,Thinking\na,Let me see", "column 'Thinking' is data"),
        ("p.csv", "prompt;max_tokens\na;1.000", "1.000 is ambiguous"),
        ("p.csv", "turns\n['a' 'b']", "not a list"),
        ("p.json", '{"prompt": ["a", "b"], "gold": [1, 2]}', "may be prompts or turns"),
        ("p.json", json.dumps({"messages": [USER], "continue_final_message": True}), "not the assistant's"),
        ("p.json", json.dumps({"messages": [USER | {"content": [{"type": "image_url"}]}]}), "'image_url'"),
        ("p.yaml", "- prompt: a", "yaml files are not read"),
        ("p.jsonl.bak", '# notes\n{"prompt": "a"}', "line 1: not JSON"),
        ("p.gz", gzip.compress(b"a prompt")[:-9], "cannot read"),
        ("p.xlsx", "prompt", "as an Excel workbook"),
        ("p.xlsx", workbook([["Notes"]], [["prompt"], ["a"]]), "first sheet, line 1: found no header"),
        ("p.csv", "", "holds no prompts"),
        ("p.json", " [\n]\n", "holds no prompts"),
        ("p.json", '["a"[]', "record 2: not JSON"),
        ("p.csv.xz", b"\xfd7zXZ\0", "xz files are not read"),
        ("p.txt", "Why?\nHow?\ntext,please\nWhat?", "line 4: the cells do not fit line 3's header"),
        ("p.csv", "one,1\ntwo,2\ntext,3", "line 3 looks like a header"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,c, d', "line 4: the cells do not fit"),
        ("p.csv", "prompt,id\na\nb,1", "line 3: the cells do not fit"),
        ("p.csv", 'id,prompt\n1,"a\n2,b', "line 2: a stray quote"),
        ("p.csv", "id,prompt\n1,", "line 2: its 'prompt' is empty"),
        ("p.csv", "prompt,prompt\na,b", "line 1: two columns"),
        ("p.parquet", "prompt", "as Parquet"),
    ],
    ids=itertools.count(),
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


def test_what_unpacks_past_a_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_UNPACKED", 100_000)
    monkeypatch.setattr(limits, "MOST_ANSWERS", 300)
    rows = [{"prompt": "a" * 1000}] * 200
    for data in (
        parquet(rows),
        gzip.compress(json.dumps(rows).encode()),
        workbook([["prompt"], *[["a" * 1000]] * 200]),
    ):
        with pytest.raises(InputError, match="unpacks to over the limit of 100,000"):
            read(data)
    with pytest.raises(InputError, match="limit of 300 answers"):
        read("a\n" * 301)


REFUSE = """
import pathlib, sys
from tts_jax.jobs.prompts import InputError, read_prompts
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
