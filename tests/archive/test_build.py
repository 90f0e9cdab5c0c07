import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import duckdb
import pyarrow.parquet as pq
import pytest
import yaml
from markdown_it import MarkdownIt
from support.records import (
    archive_of,
    make_episode,
    make_slot,
    make_task,
    write_eval,
    write_experiment,
    write_train_step,
)

from rollbook.archive.build import Member, build_archive
from rollbook.config.analysis import ArchiveConfig
from rollbook.errors import InputError, RollbookError
from rollbook.record.episode import Grade
from rollbook.record.layout import read_marker, table_files
from rollbook.record.pool import write_pool
from rollbook.record.reader import open_record
from rollbook.record.rows import episodes_from_rows
from rollbook.record.tables import TABLES
from rollbook.record.task import SetAside
from rollbook.record.writer import RecordWriter


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("records"), diverged=[("other", 1)])


@pytest.fixture(scope="module")
def archive(tmp_path_factory, sweep):
    return archive_of(tmp_path_factory.mktemp("built") / "archive", *sweep)


def rows(folder, table):
    return [row for file in table_files(folder, table) for row in pq.read_table(file).to_pylist()]


def contents(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


def member(folder, run_id="r", **changes):
    fields = {"stage": "train", "arm": "main", "seed": 0, "config": {}} | changes
    return Member(folder=folder, run_id=run_id, **fields)


def archive_of_episodes(tmp_path, *parts, **options):
    writer = RecordWriter(tmp_path / "record", "r")
    for index, episodes in enumerate(parts):
        writer.write_part(index, episodes)
    return archive_of(tmp_path / "archive", [member(writer.folder)], [], **options)


@pytest.mark.parametrize("table", ["episodes", "segments", "grades", "steps", "timings"])
def test_holds_every_row_of_every_run_once(archive, sweep, table):
    def canonical(found):
        return sorted(json.dumps(row | {"arm": None}, sort_keys=True) for row in found)

    recorded = [row for folder in {m.folder for m in sweep[0]} for row in rows(folder, table)]
    assert recorded
    assert canonical(rows(archive, table)) == canonical(recorded)


def test_lists_each_arms_use_of_each_run(archive, sweep):
    names = ("run_id", "stage", "arm", "seed", "checkpoint", "status")
    listed = rows(archive, "runs")
    assert len(listed) == len(sweep[0])
    for one in sweep[0]:
        row = {name: getattr(one, name) for name in names}
        row |= {"config": json.dumps(one.config, sort_keys=True)}
        assert dict.fromkeys(TABLES["runs"].names) | row in listed
    assert read_marker(archive).kind == "archive"
    assert set(read_marker(archive).runs) == {one.run_id for one in sweep[0]}


def test_only_what_one_arm_trained_has_its_label(tmp_path):
    members, pools = write_experiment(tmp_path, arms={"a": 0.5, "b": 0.5}, seeds=[0], steps=1)
    members += [replace(one, arm="c") for one in members if one.run_id == "train-a1-s0"]
    # A sweep of one arm: its base and RFT rows are still not the arm's own.
    members = [one for one in members if one.arm != "b" or "a1" in one.run_id]
    archive = archive_of(tmp_path / "archive", members, pools)
    assert {(row["run_id"], row["arm"]) for row in rows(archive, "episodes")} == {
        ("rft-s0", None),
        ("eval-base-s0", None),
        ("eval-rft-s0", None),
        ("train-a0-s0", "a"),
        ("eval-a0-s0", "a"),
        ("train-a1-s0", None),
        ("eval-a1-s0", "b"),
    }
    assert [row["arm"] for row in rows(archive, "steps")] == ["a", None]


def test_a_rebuild_elsewhere_and_in_another_order_has_the_same_bytes(archive, sweep, tmp_path):
    shutil.copytree(sweep[1][0].parent, tmp_path / "moved")
    members = [replace(one, folder=tmp_path / "moved" / one.run_id) for one in sweep[0][::-1]]
    again = archive_of(tmp_path / "again", members, [tmp_path / "moved" / "pool"] * 2)
    assert contents(again) == contents(archive)


def test_a_build_that_goes_on_makes_again_the_tables_that_were_damaged(archive, sweep, tmp_path):
    out, (members, pools) = shutil.copytree(archive, tmp_path / "archive"), sweep
    (out / "episodes" / "episodes-00000.parquet").unlink()
    os.truncate(out / "grades" / "grades-00000.parquet", 100)
    kept = (out / "segments" / "segments-00000.parquet").stat()
    title = "A made-up sweep"
    build_archive(out, title=title, members=members, pools=pools, config=ArchiveConfig())
    assert contents(out) == contents(archive)
    assert (out / "segments" / "segments-00000.parquet").stat().st_mtime_ns == kept.st_mtime_ns


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_sha256sum_checks_every_file(archive, tmp_path):
    def check():
        command = ["sha256sum", "--strict", "-c", "SHA256SUMS"]
        done = subprocess.run(command, cwd=copy, capture_output=True, text=True, env=env)
        return done.returncode, dict(line.split(": ") for line in done.stdout.splitlines())

    copy, env = shutil.copytree(archive, tmp_path / "copy"), os.environ | {"LC_ALL": "C"}
    fine = dict.fromkeys(set(contents(archive)) - {"SHA256SUMS"}, "OK")
    assert check() == (0, fine)
    (copy / "steps" / "steps-00000.parquet").write_bytes(b"PAR1")
    assert check() == (1, fine | {"steps/steps-00000.parquet": "FAILED"})


def test_the_cards_example_and_every_config_load_without_rollbook(archive, tmp_path):
    example = (archive / "README.md").read_text().split("```python")[1].split("```")[0]
    script = f"""
import sys
sys.modules["rollbook"] = None
{example}
import json
print(json.dumps({{
    name: [
        len(datasets.load_dataset(os.getcwd(), name, split="train")),
        len(pandas.read_parquet(name)),
        len(duckdb.sql(f"FROM '{{name}}/*.parquet'").fetchall()),
    ]
    for name in datasets.get_dataset_config_names(os.getcwd())
}}))
"""
    quiet = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "USE_TORCH": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=archive,
        env=os.environ | quiet,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected = {table: [len(rows(archive, table))] * 3 for table in (*TABLES, "set_aside")}
    assert json.loads(done.stdout.splitlines()[-1]) == expected


def test_episodes_come_back_whole_and_sorted_whatever_the_parts(tmp_path):
    episodes = [make_episode(make_slot("r", 1, draw), draw % 2 == 0) for draw in range(300)]
    segment = episodes[0].transcript.segments[0]
    kept = replace(segment, segment=1, parent_segment=0, kept_tokens=[None, [], [1, 2]] * 3)
    episodes[0] = replace(
        episodes[0], transcript=replace(episodes[0].transcript, segments=[segment, kept])
    )
    whole = archive_of_episodes(tmp_path / "whole", episodes)
    dealt = archive_of_episodes(tmp_path / "dealt", *(episodes[start::3] for start in (2, 0, 1)))
    assert episodes_from_rows({table: rows(dealt, table) for table in TABLES}) == episodes
    assert contents(dealt) == contents(whole)


def test_a_table_with_no_rows_has_a_file_with_its_columns(tmp_path):
    archive = archive_of(tmp_path / "archive", [], [])
    for table, schema in TABLES.items():
        found = duckdb.read_parquet(str(archive / table / f"{table}-00000.parquet"))
        assert (found.columns, found.fetchall()) == (schema.names, [])


def test_a_record_from_before_a_column_existed_gets_nulls(tmp_path):
    write_train_step(tmp_path / "r", "r", 1)
    (file,) = table_files(tmp_path / "r", "steps")
    pq.write_table(pq.read_table(file).drop_columns(["entropy"]), file)
    (step,) = rows(archive_of(tmp_path / "archive", [member(tmp_path / "r")], []), "steps")
    assert (step["entropy"], step["lr"]) == (None, 1e-5)


def test_a_run_held_at_two_lengths_is_stored_once_at_the_longer(tmp_path):
    for name, steps in {"short": [1], "long": [1, 2], "forked": [3]}.items():
        for step in steps:
            write_train_step(tmp_path / name, "r", step)
    short, long, forked = (member(tmp_path / n, arm=n) for n in ("short", "long", "forked"))
    archive = archive_of(tmp_path / "archive", [short, long], [])
    assert [(row["step"], row["arm"]) for row in rows(archive, "steps")] == [(1, None), (2, None)]
    with pytest.raises(RollbookError, match="hold different episodes or grades of run r"):
        archive_of(tmp_path / "refused", [long, forked], [])


def test_one_evaluation_graded_in_two_ways_is_not_merged(tmp_path):
    for name, verdict in {"strict": False, "lenient": True}.items():
        write_eval(tmp_path / name, "r", {"heldout": {"t": [verdict]}}, checkpoint="base")
    members = [member(tmp_path / name, stage="eval", arm=name) for name in ("strict", "lenient")]
    with pytest.raises(RollbookError, match="different episodes or grades"):
        archive_of(tmp_path / "archive", members, [])


def test_a_damaged_missing_or_mistaken_record_is_named(tmp_path):
    write_train_step(tmp_path / "r", "r", 1)
    with pytest.raises(RollbookError, match="not run other"):
        archive_of(tmp_path / "a", [member(tmp_path / "r", "other")], [])
    with pytest.raises(InputError, match="gone"):
        archive_of(tmp_path / "b", [member(tmp_path / "gone")], [])
    with pytest.raises(InputError, match="gone"):
        archive_of(tmp_path / "c", [], [tmp_path / "gone"])
    (file,) = table_files(tmp_path / "r", "segments")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(RollbookError, match=r"000001/segments\.parquet: cannot be read"):
        archive_of(tmp_path / "d", [member(tmp_path / "r")], [])


def test_pools_are_joined_and_a_disputed_label_is_null_and_reported(tmp_path):
    aside = [SetAside(task_id=None, place="x.jsonl, line 1", reason="not JSON")]
    write_pool(tmp_path / "p", [make_task("b"), make_task("a"), make_task("c")], aside)
    write_pool(
        tmp_path / "q", [make_task("d"), make_task("a"), make_task("c", split="heldout")], aside
    )
    archive = archive_of(tmp_path / "archive", [], [tmp_path / "p", tmp_path / "q"])
    splits = [(row["task_id"], row["split"]) for row in rows(archive, "tasks")]
    assert splits == [("a", "train"), ("b", "train"), ("c", None), ("d", "train")]
    assert rows(archive, "set_aside") == [aside[0].model_dump()]
    assert "disagree on `tasks.split` for 1 of" in (archive / "README.md").read_text()


def test_two_different_tasks_under_one_id_are_refused(tmp_path):
    write_pool(tmp_path / "p", [make_task("a")])
    write_pool(tmp_path / "q", [make_task("a", statement="Something else.")])
    with pytest.raises(InputError, match="task 'a' differs between these pools in statement"):
        archive_of(tmp_path / "archive", [], [tmp_path / "p", tmp_path / "q"])


def test_no_host_path_or_secret_gets_in_and_replies_stay_as_they_are(tmp_path):
    token, reply = "hf_" + "a1" * 17, "cat /home/user/notes.txt"
    grade = Grade(
        grader="swe",
        resolved=None,
        error=f"cannot open '{tmp_path}/patch.diff' with {token}",
        output=f'File "{tmp_path}/env/lib/python3.11/re.py"\nFile "/workspace/src/a.py"',
    )
    episode = make_episode(make_slot("r"), None, reply=reply, grade=grade)
    episode = replace(episode, transcript=replace(episode.transcript, error=f"no {tmp_path}/bwrap"))
    RecordWriter(tmp_path / "r", "r").write_part(1, [episode])
    write_pool(tmp_path / "p", [], [SetAside(task_id="t", place=f"{tmp_path}/x", reason=token)])
    config = {
        "path": f"{tmp_path}/x",
        "uri": "postgresql://me:hunter2@db/x",
        "o": {"token": "hunter2"},
    }
    archive = archive_of(tmp_path / "a", [member(tmp_path / "r", config=config)], [tmp_path / "p"])

    tables = {table: rows(archive, table) for table in (*TABLES, "set_aside")}
    everything = repr(tables) + repr(contents(archive))
    assert not any(private in everything for private in (tmp_path.name, token, "hunter2"))
    assert reply in tables["episodes"][0]["messages"]
    assert (
        tables["grades"][0]["output"] == 'File "…/lib/python3.11/re.py"\nFile "/workspace/src/a.py"'
    )


def test_the_card_counts_fates_and_says_why_verdicts_are_missing(tmp_path):
    episodes = [make_episode(make_slot("r", 1, draw), True, fate="flat") for draw in range(5)]
    episodes += [make_episode(make_slot("r", 2, draw), None, fate="excluded") for draw in range(3)]
    for draw in range(2):
        lost = make_episode(make_slot("r", 3, draw), None, fate="excluded", grade=None)
        episodes.append(replace(lost, transcript=replace(lost.transcript, exit_status="Aborted")))
    episodes.append(make_episode(make_slot("r", source="demonstration"), None, fate="trained"))
    card = (archive_of_episodes(tmp_path, episodes) / "README.md").read_text()
    for line in (
        "| r | train | main | 0 |  | complete |  | 11 |",
        "| train | flat | 5 | 0 |",
        "| train | excluded | 5 | 0 |",
        "| train | trained | 0 | 1 |",
        "not graded | 1 |",
        "`episodes.error` | 2 |",
        "`grades.error` | 3 |",
        "never sent to a grader | 0 |",
    ):
        assert line in card
    assert all(f"| `{name}` |" in card for schema in TABLES.values() for name in schema.names)


def test_user_text_stays_text_in_the_card(tmp_path):
    text = "<b>x</b> | {{ 7*7 }} [a](b) `c` _d_ **e** &amp; \\\n---\nlicense: mit #"
    write_train_step(tmp_path / "r", "r", 1)
    archive = archive_of(tmp_path / "archive", [member(tmp_path / "r", arm=text)], [], title=text)
    _, front, body = ("\n" + (archive / "README.md").read_text()).split("\n---\n", 2)
    shown = " ".join(text.split())
    assert yaml.safe_load(front)["pretty_name"] == shown
    assert "license" not in yaml.safe_load(front)
    inline = [t.children for t in MarkdownIt().enable("table").parse(body) if t.type == "inline"]
    assert [[(t.type, t.content) for t in line] for line in inline].count([("text", shown)]) == 2


def test_beside_its_records_an_archive_counts_once(archive, sweep):
    with open_record(archive, sweep[1][0].parent) as both:
        assert both.sql("SELECT count(*) FROM episodes").fetchall() == [(260,)]
