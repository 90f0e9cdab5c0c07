"""Files of chat messages for `rft.data`, and what keeps held-out tasks out of them."""

import csv
import json
from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.records import make_task

from rollbook.errors import InputError
from rollbook.record.task import CustomSpec, MathSpec, Task
from rollbook.training.data.heldout import HeldOut
from rollbook.training.data.reading import Example, read_examples

ASK = {"role": "user", "content": "Where?"}
SAY = {"role": "assistant", "content": "Here."}
ARGUMENTS = [{"path": "é", "depth": 1.5}, {"command": "ls"}]


def calling(*calls, **more):
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **more}


def wrapped(arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


EXPECTED = [
    ASK,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": f"call_1_{n}", **wrapped(json.dumps(given, ensure_ascii=False))}
            for n, given in enumerate(ARGUMENTS)
        ],
    },
]


def read(path, *rows):
    if rows:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(read_examples(path, Counter()))


@pytest.mark.parametrize(
    "messages",
    [
        [ASK, calling(*map(wrapped, ARGUMENTS))],
        [ASK, calling(*(wrapped(json.dumps(given)) for given in ARGUMENTS))],
        [ASK, calling(*({"name": "f", "arguments": given} for given in ARGUMENTS))],
        [ASK | {"content": [{"type": "text", "text": t} for t in ("Whe", "re?")]}, EXPECTED[1]],
        [{"Role": "User", "Content": "Where?", "tool_calls": None}, EXPECTED[1]],
        [*EXPECTED, {"role": "tool", "content": "No reply follows."}],
        json.dumps(EXPECTED),
    ],
)
def test_each_way_to_write_a_conversation_reads_alike(tmp_path, messages):
    (example,) = read(tmp_path / "chat.jsonl", {"messages": messages})
    assert example.messages == EXPECTED


def test_parquet_and_a_spreadsheet_read_as_json_does(tmp_path):
    row = {"messages": [ASK, calling(*map(wrapped, ARGUMENTS))], "tools": [{"name": "f"}]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "chat.parquet")
    with (tmp_path / "chat.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([row, map(json.dumps, row.values())])
    pd.DataFrame([row]).to_csv(tmp_path / "pandas.csv")
    for name in ("chat.parquet", "chat.csv", "pandas.csv"):
        (example,) = read(tmp_path / name)
        assert example.messages == EXPECTED
        assert example.tools == [{"type": "function", "function": {"name": "f"}}]


def test_a_tool_is_shown_alike_whatever_its_keys_order_and_company(tmp_path):
    function = {"parameters": {"default": None}, "remarks": "checked", "name": "f"}
    rows = [{"messages": [ASK, SAY], "tools": t} for t in ([{"function": function}], float("nan"))]
    assert [json.dumps(example.tools) for example in read(tmp_path / "chat.jsonl", *rows)] == [
        '[{"type": "function", "function": {"name": "f", "parameters": {"default": null}}}]',
        "[]",
    ]


def test_a_row_that_is_marked_unsolved_is_left_out(tmp_path):
    verdicts = [False, True, None, "FALSE"]
    rows = [{"id": n, "messages": [ASK, SAY], "resolved": v} for n, v in enumerate(verdicts)]
    assert [example.task_id for example in read(tmp_path / "chat.jsonl", *rows)] == ["1"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"conversations": [ASK, SAY]}, r"messages is missing or empty; its fields are \['conv"),
        ({"messages": "Where? Here."}, "messages: it is text that is not valid JSON"),
        ({"messages": [ASK]}, "messages has no reply"),
        ({"messages": [ASK, SAY | {"weight": 0}]}, "messages has no reply"),
        ({"messages": [SAY]}, "messages starts with the assistant's reply"),
        ({"messages": [ASK, SAY | {"role": "gpt"}]}, r"messages\[1\].role: .* not 'gpt'"),
        ({"messages": [ASK, {"role": "assistant", "text": "x"}]}, r"messages\[1\]: it has no con"),
        ({"messages": [ASK | {"content": [{"image_url": "x"}]}, SAY]}, ".*a part that is not text"),
        ({"messages": [ASK, calling(wrapped("{oops"))]}, r".*tool_calls\[0\].function.arguments"),
        ({"messages": [ASK, calling({"name": "f", "input": {}})]}, ".*arguments: Field required"),
        ({"messages": [ASK, SAY | {"content": "\ud800"}]}, ".*what is not JSON text"),
        ({"messages": [ASK, SAY], "tools": [{"type": "function"}]}, r"tools\[0\].function.name"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=rf"chat.jsonl, line 2: {cause}"):
        read(tmp_path / "chat.jsonl", {"messages": [ASK, SAY]}, row)


def question(task_id, text, **more):
    return Task(task_id=task_id, source="x", statement=text, spec=MathSpec(answer="1"), **more)


def game(task_id, **more):
    spec = CustomSpec(environment="game:Game")
    return Task(task_id=task_id, source="x", statement="Play.", spec=spec, **more)


POOL = [
    question("0", "11 mod 3?", suite="training"),
    question("test:7", "1 mod 3?", split="heldout"),
    game("a", metadata={"secret": 1}),
    game("b", metadata={"secret": 2}, split="heldout"),
]


@pytest.mark.parametrize(
    ("text", "task_id", "task", "is_held_out"),
    [
        ("Solve this:\n1  MOD 3 ?\nBe brief.", None, None, True),
        ("11 mod 3?", "0", None, False),
        ("In other words.", "7", None, True),
        ("In other words.", "7", question("7", "In other words."), True),
        ("Play.", None, None, False),
        ("Play.", "b", None, True),
        ("Play.", "z", game("z", metadata={"secret": 2}), True),
        ("Play.", "z", game("z", metadata={"secret": 1}), False),
    ],
)
def test_a_held_out_task_is_known_by_question_id_or_content(text, task_id, task, is_held_out):
    messages = [ASK, SAY, {"role": "user", "content": text}, SAY]
    example = Example("here", messages, [], task_id, (task,) if task else ())
    assert HeldOut(POOL).is_in(example) is is_held_out


PHRASES = st.lists(st.sampled_from(["a", "ab", "b"]), min_size=1, max_size=4).map(" ".join)


@given(st.lists(PHRASES, max_size=8), st.lists(PHRASES, min_size=10, max_size=20))
def test_questions_that_start_alike_are_each_found(questions, texts):
    held_out = HeldOut([make_task("t", statement=q, split="heldout") for q in questions])
    for text in texts:
        example = Example("here", [{"role": "user", "content": text}], [], None)
        assert held_out.is_in(example) is any(f" {q} " in f" {text} " for q in questions)
