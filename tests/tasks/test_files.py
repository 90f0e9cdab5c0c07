import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.maths import json_lines

from rollbook.config.tasks import TasksConfig
from rollbook.errors import InputError
from rollbook.files.rows.read import read_rows
from rollbook.files.text import read_text
from rollbook.tasks.pool import load_pool, read_tasks

ROWS = [
    {"instance_id": "1", "question": 'Zoë says "3, 4; 5".\nSum?\u2028Now.', "answer": "12"},
    {"instance_id": "2", "question": "Half of 5 €?", "answer": "2.5"},
]


def sheet(rows, delimiter=",", end="\n"):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=delimiter, lineterminator=end)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(content, name="my pool.txt"):
        path = tmp_path_factory.mktemp("rows") / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


NUMBERS = [{**r, "instance_id": int(r["instance_id"]), "answer": float(r["answer"])} for r in ROWS]
SHOUTED = [{k.upper().replace("_", " "): v for k, v in reversed(r.items())} for r in ROWS]
FORMS = {
    "json lines": json_lines(ROWS),
    "array": json.dumps(ROWS, indent=2),
    "wrapped objects": json_lines(ROWS).replace(', "answer', ',\n "answer'),
    "objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "blank lines": "\n \n" + json_lines(ROWS).replace("\n", "\n\n"),
    "crlf": json_lines(ROWS).replace("\n", "\r\n"),
    "joined files": "".join("\ufeff" + json_lines([row]) for row in ROWS),
    "numbers": json_lines(NUMBERS),
    "key case": json_lines(SHOUTED),
    "gzip": gzip.compress(json_lines(ROWS).encode("utf-16"), mtime=0),
    **{name: sheet(ROWS).encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    "parquet": parquet(NUMBERS),
    "tsv": sheet(SHOUTED, "\t"),
    "csv crlf": sheet(ROWS).replace("\n", "\r\n"),
    "semicolons": "sep=;\n" + sheet(ROWS, ";"),
    "title and empty rows": "Sums, 2nd term;;\n;;\n" + sheet(ROWS, ";", "\n;;\n"),
    "index column": sheet([{"": n, **row} for n, row in enumerate(ROWS)]),
    "repeated header": sheet(ROWS[:1]) + sheet(ROWS[1:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tasks(saved, form):
    tasks = read_tasks(str(saved(FORMS[form])))
    assert [(t.task_id, t.statement, t.spec.answer) for t in tasks] == [
        tuple(row.values()) for row in ROWS
    ]


GOOD = '{"question": "Q?", "answer": 1}\n'
BAD = {
    "line 2: not valid JSON": GOOD + '{"question": "R?", "ans\n',
    "line 3: not valid JSON": '[\n{"question": "R?"}\n{}]',
    "line 2: expected an object": GOOD + "7\n",
    "line 1: 'answer' is given twice": '{"question": "Q?", "answer": 1, "answer": 2}',
    "line 2: 'answer' is given twice": "question,answer,Answer\nQ?,1,2",
    "line 1: answer must be text or a number": '{"question": "Q?", "answer": [1, 2]}',
    "line 1: answer is missing": '{"question": "Q?", "answer": NaN}',
    "line 1: question holds a NUL or half": '{"question": "\\ud800", "answer": 1}',
    "line 1: its fields are ['text'], but a task needs": '{"text": "Q?"}',
    "line 1: nested more deeply": '{"a":' * 70 + "1" + "}" * 70,
    "line 2: nested more deeply": GOOD + '{"a":' + "[" * 100_000 + "}",
    "line 1: a number has too many digits": '{"answer": ' + "9" * 5000 + "}",
    "line 2: byte 0xeb is not UTF-8": "question,answer\nZoë?,1".encode("cp1252"),
    "UTF-16 with no byte-order mark": GOOD.encode("utf-16-le"),
    "or UTF-16 with no byte-order": GOOD.encode("utf-16-be"),
    "line 901: byte 0xeb": (GOOD * 900 + '{"question": "Zoë"}').encode("cp1252"),
    "line 4: there are more cells": 'question,answer\n"Q\n?",1\nR?,1,000',
    "line 2: a quoted cell does not end": 'question,answer\n"Q?,1\nR?,2\n',
    "line 2: answer is missing": "question,answer\nQ?",
    "line 1: not Parquet or JSON, and no header": "Q?,1\nR?,2",
    "line 2: the header lacks answer": "People;;\nQuestion;Name;Age\nWho?;Ben;23",
    "line 2: the answer '3,5' depends on the decimal mark": "question;answer\nQ?;3,5",
    "line 2: the answer '1.234' depends on the decimal mark": "question;answer\nQ?;1.234",
    "line 2: the answer '02-Jan' looks like a fraction": "question,answer\nQ?,02-Jan",
    "line 2: the answer '1.2E+15' looks like a long number": "question,answer\nQ?,1.2E+15",
    "line 2: the answer '(12.5)' looks like a negative": "question,answer\nQ?,(12.5)",
    "line 2: the answer 'n/a' stands for a missing value": "question,answer\nQ?,n/a",
    "line 2: body is missing": "Body,Question,Answer\n,Q?,1",
    "line 1: body is missing": '{"Question": "Q?", "Equation": "1", "Answer": 1, "Type": "T"}',
    "gzip data is damaged": FORMS["gzip"][:-9],
    "Parquet data is damaged": FORMS["parquet"][:-9],
    "save the sheet as CSV": b"PK\x03\x04",
}


@pytest.mark.parametrize("message", BAD)
def test_what_cannot_be_read_is_named_in_one_line(saved, message):
    with pytest.raises(InputError, match=rf"^.*my pool\.txt.*{re.escape(message)}.*\Z"):
        read_tasks(str(saved(BAD[message])))


@pytest.mark.parametrize(
    ("written", "delimiter", "mark", "answer"),
    [
        ("3,5", ";", ",", "3.5"),
        ("1.234,50", ";", ",", "1234.5"),
        ("1.234", ";", ".", "1.234"),
        ("1.234", ",", None, "1.234"),
        ("1,234", ",", None, "1234"),
        ("1,234,567", ",", None, "1234567"),
        ("7.5E+02", ",", None, "750"),
        ("\u2212\uff17", ",", None, "-7"),
        ("0.125", ";", None, "0.125"),
        ("3, 5", ";", ",", "3, 5"),
    ],
)
def test_the_decimal_mark_settles_a_spreadsheets_numbers(saved, written, delimiter, mark, answer):
    path = saved(sheet([{"question": "Q?", "answer": written}], delimiter))
    assert read_tasks(str(path), TasksConfig(decimal_mark=mark))[0].spec.answer == answer


def test_a_broken_line_can_be_set_aside(saved):
    path = saved('{"question": "cut\n' + json_lines(ROWS))
    pool = load_pool(TasksConfig(path=str(path), on_invalid="skip"))
    assert len(pool.tasks) == 2
    assert [aside.place for aside in pool.set_aside] == ["my pool.txt, line 1"]


def test_fields_keep_their_bytes_and_digits(saved):
    [row] = read_rows(saved('{"patch": " a\\r\\n", "version": 1.10}'), [])
    assert (row.get("patch"), row.text("version")) == (" a\r\n", "1.10")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_over_the_limit_is_refused(saved, pack):
    with pytest.raises(InputError, match="larger than the limit of 1,000 bytes"):
        read_text(saved(pack(b" " * 1001)), 1000)


CELL = st.text("ab,;\t\"'\né\u2028{ ", max_size=8).map(lambda text: f"<{text}>")


@given(
    st.lists(st.fixed_dictionaries({"question": CELL, "answer": CELL}), min_size=1, max_size=4),
    st.sampled_from([json_lines, json.dumps, sheet, lambda rows: sheet(rows, ";", "\r\n")]),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_rows_come_back_as_written(saved, rows, write, encoding):
    read = read_rows(saved(write(rows).encode(encoding)), [("question", "answer")])
    assert [row.fields for row in read] == rows


@given(st.sampled_from(sorted(FORMS)), st.data())
def test_a_damaged_file_is_read_or_refused_in_one_line(saved, form, data):
    content = saved(FORMS[form]).read_bytes()
    at = data.draw(st.integers(0, len(content)))
    path = saved(content[:at] + data.draw(st.binary(max_size=3)) + content[at + 2 :])
    try:
        read_tasks(str(path))
    except InputError as error:
        message = str(error)
    else:
        return
    assert re.fullmatch(r".*my pool\.txt.*", message)
