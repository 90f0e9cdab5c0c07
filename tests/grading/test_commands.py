"""`rollbook grade` and `rollbook regrade`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from support.maths import sums, write_rows
from support.records import make_episode, make_slot, make_task
from support.repo_tasks import BROKEN, FIXED, repo_task, rewrite
from support.swe import printed, refusal

from rollbook.cli.main import main
from rollbook.record.pool import task_row, write_pool
from rollbook.record.tables import TASKS
from rollbook.record.writer import RecordWriter, write_table

REWARDS = """
def counted(task, submission):
    with open("calls", "a") as file:
        file.write("x")
    return "1" in submission.response

def parts(task, submission):
    return {"form": 0.25, "right": submission.response == "1"}

def broken(task, submission):
    raise OSError("no judge")
"""
GRADE = ("grade", "--tasks", "tasks.jsonl", "--predictions", "predictions")


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("judges.py").write_text(REWARDS)
    write_rows(Path("tasks.jsonl"), [row | {"id": n} for n, row in enumerate(sums(2))])


def predict(*pairs):
    write_rows(Path("predictions"), [{"instance_id": i, "response": text} for i, text in pairs])


def test_grades_come_in_the_order_of_the_predictions(capsys):
    predict((1, "#### 2"), ("0", "#### 2"), (1, None), (0, "#### 1"))
    found = printed(capsys, *GRADE)
    assert [(f["instance_id"], f["reward"]) for f in found] == [
        *zip("1010", [1, 0, 0, 1], strict=True)
    ]
    assert main(GRADE) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["1", "True"]


def test_predictions_may_be_one_object_by_id(capsys):
    by_id = {name: {"instance_id": name, "response": "#### 1"} for name in "01"}
    Path("predictions").write_text(json.dumps(by_id, indent=2))
    assert [found["resolved"] for found in printed(capsys, *GRADE)] == [True, False]


def test_equal_submissions_are_graded_once(capsys):
    predict(*[(0, "1"), (0, "2"), (1, "1")] * 3)
    found = printed(capsys, *GRADE, "grading.reward=judges:counted")
    assert [grade["resolved"] for grade in found] == [True, False, True] * 3
    assert Path("calls").read_text() == "xxx"


def test_the_rate_is_over_tasks_and_says_what_it_leaves_out(capsys):
    write_rows(Path("tasks.jsonl"), [row | {"id": n} for n, row in enumerate(sums(11))])
    predict(*((n, f"#### {n + 1 if n < 3 else 0}") for n in range(10)))
    assert main(GRADE) == 0
    rate = capsys.readouterr().out.splitlines()[-1]
    low, high = map(float, re.search(r"3 of 10: 30.0% \[(.*), (.*)\]", rate).groups())
    assert low <= 6.7 < 65.2 <= high  # No narrower than Clopper and Pearson's.
    assert rate.endswith("over 10 tasks. Left out: 1 task with no prediction.")
    predict((0, "#### 1"), (0, "#### 1"), (0, "#### 1"), (1, "#### 0"))
    assert main(GRADE) == 0
    assert "3 of 4. With each task weighing the same, the rate is 50.0%" in capsys.readouterr().out


def test_the_table_shows_a_rewards_parts_and_where_each_prediction_is(capsys):
    predict((0, "1"), (0, "2"))
    assert main([*GRADE, "grading.reward=judges:parts"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[:3]] == [
        ["task", "resolved", "reward", "parts", "prediction"],
        ["0", "True", "1.25", "form=0.25", "right=1", "line", "1"],
        ["0", "False", "0.25", "form=0.25", "right=0", "line", "2"],
    ]


def test_a_grader_that_fails_gives_no_reward_and_exit_code_1(capsys):
    predict((0, "1"))
    (found,) = printed(capsys, *GRADE, "grading.reward=judges:broken", code=1)
    assert (found["resolved"], found["reward"], found["error"]) == (None, None, "OSError: no judge")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"instance_id": 7, "response": "1"}', "line 1: no task has the id '7'"),
        ('{"instance_id": 0, "answer": "1"}', "line 1: response is missing"),
        ('{"response": "1"}', "line 1: instance_id is missing"),
        ("", "it holds no predictions"),
    ],
)
def test_a_bad_prediction_is_refused_with_its_place(text, cause, capsys):
    Path("predictions").write_text(text)
    assert cause in refusal(capsys, *GRADE)


def record(groups, tasks):
    """`groups` is {task id: [(verdict, changes to the transcript)]}."""
    episodes = []
    for draw, (task_id, group) in enumerate(groups.items()):
        for sample, (verdict, changes) in enumerate(group):
            episode = make_episode(make_slot("run", 1, draw, sample, task_id=task_id), verdict)
            transcript = replace(episode.transcript, **changes)
            episodes.append(replace(episode, transcript=transcript, fate="trained"))
    RecordWriter(Path("results/train"), "run").write_part(1, episodes)
    write_pool(Path("results/tasks"), tasks)


def reply(text):
    return {"messages": [{"role": "assistant", "content": text}]}


def test_regrade_reports_flips_and_the_groups_that_they_change(capsys):
    boxed, plain, wrong = (True, reply(r"\boxed{4}")), (True, reply("A: 4")), (False, reply("5"))
    groups = {"mixed": [boxed, plain], "all-flip": [plain, plain], "same": [boxed, wrong]}
    record(groups, [make_task(name) for name in groups])
    unchanged = printed(capsys, "regrade", "results")
    assert (unchanged["regraded"], unchanged["flips"], unchanged["groups"]) == (6, [], [])

    stricter = ("regrade", "results", "grading.math_form=boxed", "algorithm.advantage=dr_grpo")
    found = printed(capsys, *stricter)
    flips = [(flip["task_id"], flip["before"], flip["after"]) for flip in found["flips"]]
    assert flips == [("mixed", True, False), *[("all-flip", True, False)] * 2]
    (group,) = found["groups"]
    assert (group["task_id"], group["before"], group["after"]) == ("mixed", [0, 0], [0.5, -0.5])
    assert main(stricter) == 0
    assert "3 verdicts flip" in capsys.readouterr().out


def test_regrade_runs_patches_again_and_leaves_the_aborted_alone(capsys):
    group = [
        (True, {"model_patch": rewrite(BROKEN + "#\n")}),
        (None, {"model_patch": rewrite(FIXED)}),
        (None, {"exit_status": "Aborted"}),
    ]
    record({"calc": group}, [repo_task()])
    found = printed(capsys, "regrade", "results", "algorithm.advantage=dr_grpo")
    assert (found["regraded"], found["newly_graded"], len(found["flips"])) == (2, 1, 1)
    assert found["groups"][0]["after"] == [-0.5, 0.5, None]


def test_given_tasks_replace_only_those_that_ask_the_same(capsys):
    tasks = [make_task("exam:0", statement="What is 0 + 1?"), make_task("exam:1")]
    record({task.task_id: [(True, reply("#### 4"))] for task in tasks}, tasks)
    found = printed(capsys, "regrade", "results", "--tasks", "tasks.jsonl")
    assert [flip["task_id"] for flip in found["flips"]] == ["exam:0"]


def test_regrade_names_a_task_that_the_record_lacks(capsys):
    record({"lost": [(True, {})]}, [])
    assert '"lost" for one; give a file' in refusal(capsys, "regrade", "results")


def test_regrade_refuses_tasks_whose_state_was_the_live_sandbox(capsys):
    def kinds(**by_id):
        rows = [task_row(make_task(name)) | {"kind": kind} for name, kind in by_id.items()]
        write_table(Path("results/tasks/tasks.parquet"), TASKS, rows)

    record({name: [(True, reply("#### 4"))] for name in "ab"}, [])
    kinds(a="harbor", b="math")
    found = printed(capsys, "regrade", "results")
    assert (found["regraded"], [row["task_id"] for row in found["refused"]]) == (1, ["a"])
    kinds(a="harbor", b="harbor")
    assert "live sandbox, which is not stored" in refusal(capsys, "regrade", "results")
