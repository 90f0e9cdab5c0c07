import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from rollbook.cli.main import main
from rollbook.errors import InputError
from rollbook.record.episode import Episode, Grade, Segment, Slot, Transcript
from rollbook.record.layout import find_records, table_files
from rollbook.record.pool import stream_pool, write_pool
from rollbook.record.reader import open_record
from rollbook.record.task import MathSpec, Task
from rollbook.record.writer import RecordWriter, read_part

SOLVED = Grade(grader="math", resolved=True, flags=("boxed",))


def episode(step=1, sample=0, grade=SOLVED):
    segment = Segment(
        token_ids=[5, 6, 2],
        loss_mask=[0, 1, 1],
        sampler_logprobs=[None, -0.5, -0.25],
        versions=[None, 0, 1],
        kept_tokens=[None, [6, 7], [2]],
    )
    return Episode(
        slot=Slot(
            run_id="r", seed=0, split="train", step=step, draw=0, task_id="t", sample_index=sample
        ),
        transcript=Transcript(
            exit_status="Submitted",
            messages=[{"role": "assistant", "content": "é\x1b[2J"}],
            segments=[segment],
            n_steps=1,
            truncated=False,
        ),
        grade=grade,
        reward=grade and grade.reward,
        fate="trained",
    )


def query(path, sql):
    return open_record(path).execute(sql).fetchall()


def test_episodes_come_back_as_they_were_written(tmp_path):
    episodes = [episode(), episode(sample=1, grade=None)]
    RecordWriter(tmp_path, "r").write_part(1, episodes, {"step": 1, "loss": 0.5})
    found, step = read_part(tmp_path, 1)
    assert found == episodes
    assert (step["loss"], step["entropy"]) == (0.5, None)
    assert query(tmp_path, "SELECT reward, min_version, max_version FROM episodes") == [
        (1.0, 0, 1),
        (None, 0, 1),
    ]


def test_lists_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match="loss_mask has 1 entries for 3 tokens"):
        replace(episode().transcript.segments[0], loss_mask=[1])


def test_a_part_that_fails_half_way_is_not_seen(tmp_path):
    writer = RecordWriter(tmp_path, "r")
    with pytest.raises(Exception, match="high"):
        writer.write_part(1, [episode()], {"step": 1, "loss": "high"})
    assert not writer.has_part(1)
    assert query(tmp_path, "SELECT count(*) FROM episodes") == [(0,)]


def test_a_run_held_several_times_counts_once_by_its_fullest_copy(tmp_path):
    RecordWriter(tmp_path / "a-short", "r").write_part(1, [episode()])
    for name, grade in (("b-ungraded", None), ("c-graded", SOLVED)):
        writer = RecordWriter(tmp_path / name, "r")
        for step in (1, 2):
            writer.write_part(step, [episode(step, grade=grade)])
    assert query(tmp_path, "SELECT count(*), count(reward) FROM episodes") == [(2, 2)]


def test_odd_folder_names_are_only_names(tmp_path):
    RecordWriter(tmp_path / "it's [a]*" / "seed=7", "r").write_part(1, [episode()])
    assert query(tmp_path, "SELECT seed FROM episodes") == [(0,)]


def test_a_linked_record_is_read_once_and_a_link_upwards_adds_nothing(tmp_path):
    RecordWriter(tmp_path / "results" / "near", "r").write_part(1, [episode()])
    for name in ("far", "unrelated"):
        slot = replace(episode().slot, run_id=name)
        RecordWriter(tmp_path / name, name).write_part(1, [replace(episode(), slot=slot)])
    for link, target in {"a": "far", "b": "far", "loop": "results", "up": "."}.items():
        (tmp_path / "results" / link).symlink_to(tmp_path / target)
    assert [record.runs for record in find_records(tmp_path / "results")] == [("far",), ("r",)]


def test_a_column_that_an_older_record_lacks_is_null(tmp_path):
    RecordWriter(tmp_path, "r").write_part(1, [episode()])
    (file,) = table_files(tmp_path, "episodes")
    pq.write_table(pq.read_table(file).drop_columns("suite"), file)
    assert query(tmp_path, "SELECT suite, task_id FROM episodes") == [(None, "t")]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "record.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"record\.json: format version 99"):
        open_record(tmp_path)


def test_a_pool_comes_back_as_it_was_written(tmp_path):
    tasks = [Task(task_id="t", source="x", statement="1+1?", spec=MathSpec(answer="2"))]
    write_pool(tmp_path, tasks)
    assert list(stream_pool(tmp_path)) == tasks


def test_sql_prints_strict_json_and_loses_no_column(tmp_path, capsys):
    RecordWriter(tmp_path, "r").write_part(1, [episode()])
    sql = "SELECT 1.5 AS a, 2 AS a, 'nan'::double AS b, token_ids FROM segments"
    assert main(["sql", str(tmp_path), sql, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert list(row.values()) == [1.5, 2, None, [5, 6, 2]]


def test_sql_names_the_fault_in_one_line(tmp_path, capsys):
    RecordWriter(tmp_path, "r")
    assert main(["sql", str(tmp_path), "SELECT rewrad FROM episodes"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "rewrad" in line
