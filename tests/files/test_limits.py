"""Each stated limit is the one in the code, and a file past it gets one line."""

import csv
import gzip
import json
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import files
from support.projects import CHECKOUT

from rollbook.analysis.scans import patterns
from rollbook.archive.importing import members
from rollbook.config import bounds, compose, yaml_tables
from rollbook.config.overrides import parse
from rollbook.environments.harbor import folder
from rollbook.environments.math import answers
from rollbook.environments.repo.grading import logs
from rollbook.environments.repo.local import trees
from rollbook.errors import InputError
from rollbook.files import nesting, text, toml_tables
from rollbook.files import text as textfiles
from rollbook.files.rows import parquet_rows, sheets

STATED = {
    "a pool, predictions": textfiles.MAX_BYTES,
    "a line of a pool": text.MAX_LINE_CHARACTERS,
    "a Parquet file, unpacked": parquet_rows.MAX_UNPACKED_BYTES,
    "rows of a Parquet file": parquet_rows.MAX_ROWS,
    "a cell": sheets.MAX_CELL_CHARACTERS,
    "lines above": sheets.MAX_TITLE_LINES,
    "a maths answer": answers.MAX_ANSWER_CHARACTERS,
    "nesting": nesting.MAX_DEPTH,
    "a YAML file": yaml_tables.MAX_BYTES,
    "keys and values": yaml_tables.MAX_NODES,
    "`${…}` references": bounds.MAX_INTERPOLATIONS,
    "the text that they": bounds.MAX_INTERPOLATED_CHARACTERS,
    "arms": compose.MAX_ARMS,
    "a TOML file": toml_tables.MAX_BYTES,
    "Harbor's `instruction.md`": folder.MAX_INSTRUCTION_BYTES,
    "each of Harbor's": folder.MAX_PART_BYTES,
    "a local repository": trees.MAX_TREE_BYTES,
    "in an import, one": members.MAX_BYTES,
    "in an import, archives": members.MAX_LAYERS,
    "CPU time of a scan's pattern": patterns.MAX_SECONDS,
    "a line of a test log": logs.MAX_LINE,
}


def test_the_manual_states_the_limits_of_the_code():
    page = (CHECKOUT / "docs/concepts/limits.md").read_text()
    table = page.partition("## Sizes")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.*) \| ([\d,]+) ?(\w*).*\|$", table, re.MULTILINE)
    for (what, number, unit), (start, limit) in zip(rows, STATED.items(), strict=True):
        assert what.startswith(start)
        assert int(number.replace(",", "")) << {"MiB": 20, "GiB": 30}.get(unit, 0) == limit, what


def refusal(read, path):
    with pytest.raises(InputError) as refused:
        read(path)
    (line,) = str(refused.value).splitlines()
    assert len(line) < 400
    return line


def lists(levels):
    return "[" * levels + "]" * levels


TASK = '[environment]\ndocker_image = "a"\n[metadata]\n'
PRIME_RL = 'model.name = "a/b"\n[[orchestrator.train.source]]\n[notes]\n'
OPTIONS = "# @package _global_\ntasks:\n  source: a:b\n  options:\n"
# Each writes a file whose values lie in so many levels.
NESTED = {
    "pool": (files.pool, lambda n: f'{{"question": "Q?", "answer": 1, "a": {lists(n - 1)}}}'),
    "predictions": (
        files.predictions,
        lambda n: f'{{"instance_id": 1, "response": "1", "a": {lists(n - 1)}}}',
    ),
    "registry": (
        files.registry,
        lambda n: f'[{{"name": "set", "version": 1.10, "tasks": [], "a": {lists(n - 2)}}}]',
    ),
    "dump": (
        files.dump,
        lambda n: f'{{"input": "", "output": "", "score": 1, "a": {lists(n - 1)}}}',
    ),
    "experiment": (files.experiment, lambda n: f"{OPTIONS}    a: {lists(n - 3)}"),
    "task.toml": (files.task_toml, lambda n: f"{TASK}a = {lists(n - 2)}"),
    "dotted key": (files.task_toml, lambda n: f"{TASK}{'a.' * (n - 2)}a = 1"),
    "prime-rl": (files.prime_rl, lambda n: f"{PRIME_RL}a = {lists(n - 2)}"),
}


@pytest.mark.parametrize("kind", NESTED)
def test_nesting_is_read_up_to_the_limit_and_refused_past_it(save, kind):
    read, write = NESTED[kind]
    read(save("a.json", write(64)))
    for levels in (65, 100_000):
        assert "limit of 64 levels" in refusal(read, save("a.json", write(levels)))


@pytest.mark.parametrize("levels", [65, 400])
def test_an_override_has_that_limit_too(levels):
    assert "override a: nested more deeply" in refusal(parse, f"a={lists(levels)}")


@pytest.mark.parametrize("read", [files.experiment, files.params])
def test_aliases_count_as_all_that_they_stand_for(save, read):
    doubling = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    assert "limit of 100,000 keys and values" in refusal(read, save("a", doubling))
    assert "line 1: nested more deeply" in refusal(read, save("a", "a: &a [*a]"))


def test_aliases_and_merges_are_still_read(save):
    own = "# @package _global_\nrft: &own {lr: 0.10, eps: 0.5}\ntrain: {<<: *own, eps: 0.25}"
    config = files.experiment(save("a", own))
    assert (config.rft.eps, config.train.lr, config.train.eps) == (0.5, 0.1, 0.25)


@pytest.mark.parametrize(
    "read", [files.pool, files.predictions, files.registry, files.graded_log, files.prime_rl]
)
def test_a_file_past_its_limit_is_refused_unread(save, read):
    os.truncate(path := save("large", ""), textfiles.MAX_BYTES + 1)
    assert "large: larger than the limit" in refusal(read, path)


@pytest.mark.parametrize(
    ("read", "limit"),
    [
        (files.experiment, yaml_tables.MAX_BYTES),
        (files.params, yaml_tables.MAX_BYTES),
        (files.task_toml, toml_tables.MAX_BYTES),
        (files.prime_rl, toml_tables.MAX_BYTES),
        (files.instruction, folder.MAX_INSTRUCTION_BYTES),
    ],
)
def test_gzip_is_measured_unpacked(save, read, limit):
    packed = gzip.compress(b"#" * (1 << 20)) * (limit >> 20) + gzip.compress(b"#")
    assert f"larger than the limit of {limit:,} bytes" in refusal(read, save("a", packed))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_line_with_no_end_is_refused(save, monkeypatch, encoding):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 1000)
    path = save("a.jsonl", ("\n" + "a" * 1001).encode(encoding))
    for read in (files.training_log, files.pool, files.predictions, files.dump):
        assert "a.jsonl, line 2: longer than the limit of 1,000" in refusal(read, path)


def test_a_giant_cell_is_refused_with_its_line(save, monkeypatch, request):
    usual = csv.field_size_limit(1)
    request.addfinalizer(lambda: csv.field_size_limit(usual))
    monkeypatch.setattr(sheets, "MAX_CELL_CHARACTERS", 1000)
    path = save("a.csv", f"question,answer\n{'Q' * 1000},1\n{'R' * 1001},1")
    assert "line 3: a cell is longer than the limit of 1,000" in refusal(files.pool, path)


def test_a_header_is_sought_below_fifty_lines(save):
    assert len(files.pool(save("a.csv", "\n" * 50 + "question,answer\nQ?,1"))) == 1
    assert "no header" in refusal(files.pool, save("a.csv", "\n" * 51 + "question,answer\nQ?,1"))


@pytest.mark.parametrize("form", ["plain", "repeated", "categorical"])
def test_parquet_is_measured_unpacked(save, monkeypatch, form):
    questions, path = pa.array(["Q" * 1000] * 1000), save("a.parquet", "")
    column = questions.dictionary_encode() if form == "categorical" else questions
    table = pa.table({"question": column, "answer": [1] * 1000})
    pq.write_table(table, path, use_dictionary=form != "plain", compression="zstd")
    assert path.stat().st_size < 10_000
    monkeypatch.setattr(parquet_rows, "MAX_UNPACKED_BYTES", 500_000)
    assert "unpacks to more than the limit of 500,000 bytes" in refusal(files.pool, path)
    monkeypatch.setattr(parquet_rows, "MAX_ROWS", 999)
    assert "more than the limit of 999 rows" in refusal(files.pool, path)


def test_parquet_has_the_limit_on_nesting(save):
    def saved(levels):
        inner = json.loads('{"a":' * (levels - 1) + "1" + "}" * (levels - 1))
        path = save("a.parquet", "")
        pq.write_table(pa.Table.from_pylist([{"question": "Q?", "answer": 1, "a": inner}]), path)
        return path

    assert len(files.pool(saved(64))) == 1
    assert "limit of 64 levels" in refusal(files.pool, saved(65))
