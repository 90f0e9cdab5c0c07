"""Every column of a row reaches the task's metadata, and changes nothing else about the task."""

import json
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import SWE_ROW
from support.maths import write_rows

from rollbook.archive.pools import joined_tasks
from rollbook.config.compose import compose
from rollbook.config.harness import HarnessConfig
from rollbook.config.tasks import TasksConfig
from rollbook.environments.repo.attempt import statement
from rollbook.errors import InputError
from rollbook.pipeline.handover import read_ahead, take_pool
from rollbook.pipeline.job import Job
from rollbook.record.pool import stream_pool, write_pool
from rollbook.tasks.pool import load_pool, read_tasks

PLAIN = {"question": "Q?", "answer": "7"}
FORMATS = {
    "plain": PLAIN,
    "gsm8k": {"question": "Q?", "answer": "3 + 4\n#### 7"},
    "math": {"problem": "Q?", "solution": "\\boxed{7}"},
    "svamp": {"body": "A has 7.", "question": "How many?", "answer": "7"},
    "verl": {"prompt": "Say: Q?", "question": "Q?", "reward_model": {"ground_truth": "7"}},
    "swe-bench": SWE_ROW | {"hints_text": "Change line 3."},
}
# The first 16 digits of the SHA-256 of the whole statement, as JSON.
IDS = {"svamp": "b174655c82f7b950", "verl": "530a8560013d150a"}
OWN = {"unit": "cm", "weights": [1, 2.5], "rubric": {"Must Say": ["a"]}, "strict": True}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved(tmp_path):
    return lambda rows, name="pool.jsonl": str(write_rows(tmp_path / name, rows))


@pytest.mark.parametrize("source", FORMATS)
def test_every_column_is_kept_and_none_is_shown(saved, source):
    row = FORMATS[source] | OWN
    [task], [bare] = read_tasks(saved([row])), read_tasks(saved([FORMATS[source]]))
    assert task.source == source
    assert task.metadata == {name.lower(): value for name, value in row.items()}
    assert task.model_dump(exclude={"metadata"}) == bare.model_dump(exclude={"metadata"})
    shown = statement(task, HarnessConfig(contract_ground=True))
    assert "line 3" not in shown
    assert shown == statement(
        task.model_copy(update={"metadata": {}}), HarnessConfig(contract_ground=True)
    )


@pytest.mark.parametrize("source", IDS)
def test_a_question_column_has_no_say_in_the_id_of_a_longer_statement(saved, source):
    assert read_tasks(saved([FORMATS[source]]))[0].task_id == IDS[source]


def test_columns_that_rollbook_has_a_meaning_for_change_no_pool(saved):
    rows = [
        {"instance_id": f"a__b-{n}", "question": f"{n}?", "answer": n, "mix": "x"} for n in (1, 2)
    ]
    exam = saved([rows[0] | {"question": "Another?"}], "exam.jsonl")
    pool = load_pool(TasksConfig(path=saved(rows), heldout="suites", suites={"exam": exam}))
    assert [(t.metadata.get("mix"), t.metadata["mix_"]) for t in pool.tasks] == [(None, "x")] * 3


def test_cells_of_a_sheet_are_text(tmp_path):
    (tmp_path / "a.csv").write_text("Question;Answer;Max Len;note\nQ?;7;010;")
    assert read_tasks("a.csv")[0].metadata == PLAIN | {"max_len": "010", "note": None}


def stored(tasks, folder):
    folder.mkdir()
    write_pool(folder, tasks)
    assert list(stream_pool(folder)) == tasks
    assert [task.model_validate_json(task.model_dump_json()) for task in tasks] == tasks
    return folder


def test_the_types_of_parquet_become_json(tmp_path):
    columns = {
        "day": ([date(2024, 1, 2)], "2024-01-02"),
        "at": ([datetime(2024, 1, 2, 3, tzinfo=UTC)], "2024-01-02T03:00:00Z"),
        "at_ns": (pa.array([10**9], pa.timestamp("ns")), "1970-01-01T00:00:01"),
        "took": ([timedelta(seconds=5)], "PT5S"),
        "blob": ([b"\xff\xfe"], "//4="),
        "price": ([Decimal("1.50")], 1.5),
        "gap": ([float("nan")], None),
        "most": ([float("inf")], "inf"),
        "short": (pa.array([[0.1]], pa.list_(pa.float32())), [0.1]),
        "map": (pa.array([[(1, b"a")]], pa.map_(pa.int8(), pa.binary())), {"1": "YQ=="}),
        "deep": ([{"a": [{"b": date(2024, 1, 2)}]}], {"a": [{"b": "2024-01-02"}]}),
    }
    given = {name: pair[0] for name, pair in columns.items()}
    pq.write_table(pa.table({"question": ["Q?"], "answer": ["7"], **given}), "a.parquet")
    [task] = tasks = read_tasks("a.parquet")
    assert task.metadata == PLAIN | {name: pair[1] for name, pair in columns.items()}
    stored(tasks, tmp_path / "pool")


def test_what_json_cannot_store_is_still_a_task(tmp_path, saved):
    [task] = tasks = read_tasks(saved([PLAIN | {"a": [float("nan"), 0.1, 2**70], "b": "é\0"}]))
    assert task.metadata == PLAIN | {"a": [None, 0.1, 2**70], "b": "é\0"}
    (tmp_path / "b.jsonl").write_text(json.dumps(PLAIN | {"cut": "a\ud83d"}))
    more = read_tasks("b.jsonl")
    assert more[0].metadata["cut"] == "a\\ud83d"
    stored([*tasks, *more], tmp_path / "pool")


def test_the_rows_of_a_function_keep_their_columns(tmp_path):
    (tmp_path / "own_columns.py").write_text(
        "import numpy as np, pandas as pd\n"
        "def rows():\n"
        "    yield dict(question='Q?', answer='7', a=np.arange(2), b={2, 1}, c=pd.NaT, d=object())"
    )
    [task] = load_pool(TasksConfig(source="own_columns:rows", heldout="training")).tasks
    assert task.metadata == PLAIN | {"a": [0, 1], "b": [1, 2], "c": None, "d": "<object>"}


TWINS = [PLAIN | {"unit": unit, "index": n} for n, unit in enumerate(["cm", "km", "km"])]


def units(pool):
    return sorted(task.metadata["unit"] for task in pool.tasks)


def test_rows_that_a_reward_can_tell_apart_are_two_tasks(saved):
    config = TasksConfig(path=saved(TWINS), heldout="training")
    assert units(load_pool(config)) == ["cm"]
    pool = load_pool(config, own_reward=True)
    assert units(pool) == ["cm", "km"]
    assert [aside.reason[:12] for aside in pool.set_aside] == ["duplicate of"]
    saved(TWINS[::-1])
    assert load_pool(config, own_reward=True).tasks == pool.tasks
    assert {t.task_id for t in read_tasks(config.path, own_reward=True)} == {
        t.task_id for t in pool.tasks
    }


def test_without_validation_one_pool_suits_every_reward(saved):
    config = TasksConfig(path=saved(TWINS), heldout="training", validation="none")
    assert units(load_pool(config)) == ["cm", "km"]
    assert load_pool(config) == load_pool(config, own_reward=True)


def test_they_are_two_tasks_across_a_mix_too(saved):
    mix = {
        "a": {"path": saved(TWINS[:2], "a.jsonl")},
        "b": {"path": saved([TWINS[2], PLAIN | {"unit": "m"}])},
    }
    pool = load_pool(TasksConfig(mix=mix, heldout="training"), own_reward=True)
    assert units(pool) == ["cm", "km", "m"]


def test_they_need_two_ids_and_one_answer(saved):
    with pytest.raises(InputError, match="the same id is on a different task"):
        read_tasks(saved([row | {"id": 1} for row in TWINS]), own_reward=True)
    with pytest.raises(InputError, match="the same question has a different answer"):
        load_pool(TasksConfig(path=saved([TWINS[0], TWINS[1] | {"answer": 8}])), own_reward=True)


def test_no_question_is_on_both_sides_of_the_split(saved):
    rows = [row | {"question": f"{n}?"} for n in range(4) for row in TWINS]
    tasks = load_pool(TasksConfig(path=saved(rows), heldout_size=3), own_reward=True).tasks
    held, trained = ({t.statement for t in tasks if t.split == s} for s in ("heldout", "train"))
    assert (len(held), len(trained), held & trained) == (2, 2, set())


def test_an_archive_has_no_secret_column_and_joins_files_with_other_columns(saved, tmp_path):
    own = {"api_key": "k", "judge": {"url": "https://me:pw@a.example/x", "hf_token": "t"}}
    pools = [
        stored(read_tasks(saved([PLAIN | more])), tmp_path / name)
        for name, more in {"a": own | {"index": 1}, "b": {"index": 2, "unit": "cm"}}.items()
    ]
    [table] = joined_tasks(pools, disputed := Counter())
    public = {"unit": "cm", "judge": {"url": "https://REDACTED@a.example/x"}}
    assert json.loads(table["metadata"][0].as_py()) == PLAIN | public
    assert disputed == {"metadata.index": 1}


def test_the_tasks_stage_keeps_rows_apart_for_a_reward(saved, tmp_path):
    (tmp_path / "by_unit.py").write_text("def reward(task, submission):\n    return True\n")
    words = [
        f"tasks.path={saved(TWINS)}",
        "tasks.heldout=training",
        "grading.reward=by_unit:reward",
    ]
    config = compose(words).config
    job = Job.model_construct(stage="tasks", key="a" * 64, config=config, identity={"pool": None})
    assert units(read_ahead(job)) == units(take_pool(job)) == ["cm", "km"]
