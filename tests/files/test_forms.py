"""Every kind of file, in every form in which people save it, gives the clean file's result."""

import gzip
import json
import re
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import files
from support.maths import json_lines, math_task

from rollbook.config.compose import compose
from rollbook.config.tasks import TasksConfig
from rollbook.errors import InputError
from rollbook.history.regrading.predictions import read_predictions


class Kind(NamedTuple):
    name: str
    read: Callable
    expected: object
    clean: str
    others: dict[str, str]
    """The same content, written another way."""


def as_json(rows, numbers):
    """`numbers` are the rows with a number wherever one can stand for text."""
    return json_lines(rows), {
        "array": json.dumps(rows, indent=2),
        "key order": json_lines([dict(reversed(row.items())) for row in rows]),
        "key case": json_lines([{key.swapcase(): v for key, v in row.items()} for row in rows]),
        "numbers": json_lines([row | more for row, more in zip(rows, numbers, strict=True)]),
    }


def maths(path):
    return [(task.task_id, task.statement, task.spec.answer) for task in files.pool(path)]


def swe(path):
    return [(t.task_id, t.statement, t.spec.fail_to_pass, t.spec.patch) for t in files.pool(path)]


def settings(path):
    config = files.experiment(path)
    return config.train.lr, config.tasks.path, config.cluster.account, config.cluster.env


def task_settings(path):
    task = files.task_toml(path)
    return task.spec.image, task.spec.network, task.spec.env, task.metadata


def converted(path):
    config = files.prime_rl(path)
    return config["train"]["steps"], config["cluster"]["env"], config["unmapped"]


def grade(path):
    found = files.graded_log(path)
    return found["resolved"], found["tests_run"], found["tests_status"]["FAIL_TO_PASS"]["success"]


def episodes(path):
    return [(e["step"], e["resolved"], e["messages"][-1]["content"]) for e in files.dump(path)]


def trajectory(path):
    return [(e["task_id"], e["model_patch"], e["messages"]) for e in files.dump(path)]


# It changes a file with Windows line ends, and has spaces at its lines' ends.
PATCH = "diff --git a/é b/é\n--- a/é\n+++ b/é\n@@ -1,2 +1,2 @@\n \r\n-a \r\n+b\t\r\n"
SUMS = [("1", "Half of 5 €, Zoë?", "2.5"), ("2", "三 + 四?", "7")]
SUM_ROWS = [dict(zip(("instance_id", "question", "answer"), row, strict=True)) for row in SUMS]
SHEET = 'instance_id,question,answer\n1,"Half of 5 €, Zoë?",2.5\n2,三 + 四?,7\n'
HANDED_IN = [{"instance_id": "1", "response": "18"}, {"instance_id": "2", "model_patch": PATCH}]
HANDED_IN_LINES, HANDED_IN_OTHERS = as_json(HANDED_IN, [{"response": 18}, {"instance_id": 2}])
YAML = """\
# @package _global_
train: {lr: 1e-5}
tasks:
  path: "données/my pool.csv"
cluster:
  account: "0123"
  env: {CUDA: "12.10"}
"""
TOML = """\
[environment]
docker_image = "acme/a:1"
allow_internet = false
env = {PYTHON = "3.10"}
[metadata]
author = "Zoë"
hours = 1.50
"""
PRIME_RL = """\
max_steps = 5
[model]
name = "acme/small"
[env_vars]
CUDA = "12.10"
WHO = "Zoë"
[[orchestrator.train.source]]
env.taskset.id = "scaleswe"
"""
LISTED = {"name": "7", "path": "tâches/a b", "git_url": "../repo", "git_commit_id": None}
SETS = [{"name": "set", "version": v, "tasks": t} for v, t in (("1.1", []), ("1.10", [LISTED]))]
LOG = """\
=== PASSES ===
FAILED t.py::test_b
=== short test summary info ===
PASSED t.py::test_a[é]
PASSED t.py::test_b
"""
SAMPLES = [
    {"input": "Zoë?", "output": "18", "score": 0.5, "acc": 1, "step": 3},
    {"input": "Zoë?", "output": "三", "score": 0.5, "acc": 0, "step": 4},
]
TALK = [{"role": "user", "content": "Größe?"}]
RUN = {"instance_id": "7", "messages": TALK, "model_patch": PATCH}

KINDS = {
    "maths rows": Kind(
        "a pool.jsonl", maths, SUMS, *as_json(SUM_ROWS, [{"answer": 2.5}, {"instance_id": 2}])
    ),
    "maths sheet": Kind(
        "a pool.csv",
        maths,
        SUMS,
        SHEET,
        {
            "key case": SHEET.replace("instance_id,question", "Instance ID,QUESTION"),
            "tabs": "answer\tid\tquestion\n2.5\t1\tHalf of 5 €, Zoë?\n7\t2\t三 + 四?",
            "semicolons": "Sums;;\n;;\nid;question;answer\n1;Half of 5 €, Zoë?;2.50\n2;三 + 四?;7",
            "joined": SHEET.replace("2,三 + 四?,7", '\ufeff"answer",id,question\n7,2,三 + 四?'),
            "spare commas": 'id,question,answer,n\n1,"Half of 5 €, Zoë?",2.5,1,\n2,三 + 四?,7,,',
        },
    ),
    "swe rows": Kind(
        "a pool.jsonl",
        swe,
        [("7", "Größe is wrong.", ("t.py::test_a[é]",), PATCH)],
        *as_json([files.SWE_ROW | {"patch": PATCH}], [{"instance_id": 7}]),
    ),
    "predictions": Kind(
        "my preds.jsonl",
        files.predictions,
        [("1", "18", None), ("2", None, PATCH)],
        HANDED_IN_LINES,
        HANDED_IN_OTHERS
        | {
            "by id": json.dumps({row["instance_id"]: row for row in HANDED_IN}).replace(
                "instance_id", "Instance_ID"
            ),
            "sheet": f'instance_id,response,model_patch\r\n1,18,\r\n2,,"{PATCH}"\r\n',
        },
    ),
    "experiment": Kind(
        "a.yaml",
        settings,
        (1e-5, "données/my pool.csv", "0123", {"CUDA": "12.10"}),
        YAML,
        {
            "numbers": YAML.replace('"', ""),
            "key order": "---\n# Mine.\n" + YAML.replace("train", "#") + "train: {lr: 1e-5}",
        },
    ),
    "params": Kind(
        "a.yaml",
        files.params,
        ["experiment=1.10", "tasks.path=é b.csv"],
        'experiment: "1.10"\noverrides: "tasks.path=\'é b.csv\'"\n',
        {"key order and numbers": "overrides: [tasks.path=é b.csv]\nexperiment: 1.10"},
    ),
    "task.toml": Kind(
        "a.toml",
        task_settings,
        ("acme/a:1", False, {"PYTHON": "3.10"}, {"harbor": {"author": "Zoë", "hours": 1.5}}),
        TOML,
        {
            "numbers": TOML.replace('"3.10"', "3.10"),
            "key order": "[".join(["", *reversed(TOML.split("[")[1:])]),
        },
    ),
    "instruction.md": Kind("a.md", files.instruction, "Größe?", "<!-- canary -->\nGröße?\n", {}),
    "registry": Kind(
        "my registry.json",
        files.registry,
        [LISTED],
        json.dumps(SETS, indent=2, ensure_ascii=False),
        {
            "lines": json_lines(SETS),
            "key order": json.dumps(SETS, sort_keys=True),
            "key case": re.sub(r'"\w+":', lambda key: key[0].upper(), json.dumps(SETS)),
            "numbers": re.sub(r'"([\d.]+)"', r"\1", json.dumps(SETS)),
        },
    ),
    "prime-rl": Kind(
        "run.toml",
        converted,
        (5, {"CUDA": "12.10", "WHO": "Zoë"}, []),
        PRIME_RL,
        {"numbers": PRIME_RL.replace('"12.10"', "12.10")},
    ),
    "test log": Kind(
        "a log.txt",
        grade,
        (True, 2, ["t.py::test_a[é]"]),
        LOG,
        {"spaces": LOG.replace("\n", " \n"), "rotated": "\0" * 300 + "\n" + LOG},
    ),
    "training log": Kind(
        "a log.txt",
        files.training_log,
        [(60.5, 0), (3600.25, 1)],
        "[1970-01-01 00:01:00.5] é.py:1 - rollout 0: {}\n[1970-01-01T01:00:00,25] rollout 1: {}\n",
        {},
    ),
    "verl dump": Kind(
        "a dump.jsonl",
        episodes,
        [(3, True, "18"), (4, False, "三")],
        *as_json(SAMPLES, [{"output": 18}, {"step": 4.0}]),
    ),
    "trajectory": Kind(
        "a b_0.json",
        trajectory,
        [("7", PATCH, TALK)],
        json.dumps(RUN, indent=2, ensure_ascii=False),
        {
            "key order": json.dumps(dict(reversed(RUN.items()))),
            "key case": json.dumps({key.title(): value for key, value in RUN.items()}),
            "a role's case": json.dumps(RUN).replace('"user"', '"User"'),
            "one key's case": json.dumps(RUN).replace("instance_id", "Instance_ID"),
            "numbers": json.dumps(RUN | {"instance_id": 7}),
        },
    ),
}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}
CASES = [(kind, form) for kind in KINDS for form in (*SAVED, *KINDS[kind].others)]


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_the_form_makes_no_difference(save, kind, form):
    name, read, expected, clean, others = KINDS[kind]
    name = "my preds.csv" if form == "sheet" else name
    assert read(save(name, others.get(form) or SAVED[form](clean))) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_utf_16_with_no_mark_is_refused_and_never_read_as_empty(save, kind):
    name, read, _, clean, _ = KINDS[kind]
    with pytest.raises(InputError, match="UTF-16 with no byte-order mark; save it as UTF-8"):
        read(save(name, clean.encode("utf-16-le")))


@pytest.mark.parametrize("kind", ["maths rows", "predictions", "verl dump"])
def test_json_lines_may_be_named_json(save, kind):
    assert KINDS[kind].read(save("a.json", KINDS[kind].clean)) == KINDS[kind].expected


@pytest.mark.parametrize(("mark", "read"), [(",", "3.5"), (".", "3,5")])
def test_the_decimal_mark_settles_a_sheet_of_predictions(save, mark, read):
    path = save("a.csv", "instance_id;response\n1;3,5\n1;It is 3,5 or so.")
    found = read_predictions(path, [math_task("1", "1")], TasksConfig(decimal_mark=mark))
    assert [given.submission.response for given in found] == [read, "It is 3,5 or so."]


def test_params_may_hold_settings_as_dvc_writes_them(save):
    text = "train: {lr: 1e-05, lora: null}\nseeds: [0, 1]\nmodel: smollm2_135m\n"
    text += "cluster: {env: {A: 'a,b', B: 'null', C: '1.10'}}\noverrides: train.lr=0.5"
    config = compose(files.params(save("a", text))).config
    assert (config.train.lr, config.train.lora, config.seeds) == (1e-5, None, (0, 1))
    assert config.cluster.env == {"A": "a,b", "B": "null", "C": "1.10"}
    assert config.model == compose(["model=smollm2_135m"]).config.model


HEAD = "# @package _global_\n"
AMBIGUOUS = [
    (
        "maths sheet",
        "id,question,answer,solution\n1,Add 1, 2,3,\n2,R?,4,",
        "line 2: there are more",
    ),
    ("maths sheet", "question,answer\nQ?,1\nTotal,1", "line 3: 'Total' looks like a spreadsheet's"),
    (
        "maths rows",
        r'{"question": "Q?", "answer": "\frac{1}{2}"}',
        "line 1: the answer has a contr",
    ),
    ("predictions", "instance_id;response\n1;3,5", "line 2: the answer '3,5' depends on the"),
    ("predictions", 'instance_id,response\n1,"3,5"', "the answer '3,5' depends on the decimal"),
    ("predictions", "instance_id,response\n1,02-Jan", "line 2: the answer '02-Jan' looks like"),
    ("experiment", HEAD + "TRAIN: {STEPS: 3}", "unknown key; did you mean train.steps?"),
    ("experiment", HEAD + "train: {steps: 010}", "mine.yaml, line 2: YAML reads 010 as 8"),
    ("experiment", HEAD + "cluster:\n  gpu: {minutes: 4:00:00}", "line 3: YAML reads 4:00:00 as"),
    ("experiment", HEAD + "- train", "mine.yaml, line 2: expected settings"),
    ("experiment", (HEAD + "# café").encode("cp1252"), "mine.yaml, line 2: byte 0xe9"),
    ("params", "overrides: a=1\noverrides: b=2", 'key overrides in "params.yaml", line 2'),
    ("params", "Experiment: smoke", "params.yaml: unknown key Experiment"),
    ("task.toml", TOML.replace("allow_i", "Allow_I"), "another spelling of allow_internet"),
    ("prime-rl", PRIME_RL.replace("max_s", "MAX_S"), "keep their case; write max_steps"),
    ("registry", '[{"name": "a",\n"name": "b"}]', "line 1: 'name' is given twice"),
]


@pytest.mark.parametrize(("kind", "content", "said"), AMBIGUOUS, ids=[c[2] for c in AMBIGUOUS])
def test_what_could_be_read_in_two_ways_is_refused(save, kind, content, said):
    with pytest.raises(InputError, match=rf"\A.*{re.escape(said)}.*\Z"):
        KINDS[kind].read(save(KINDS[kind].name.replace("preds.jsonl", "preds.csv"), content))


def test_a_groups_file_is_read_alike_and_is_named_for_its_faults(save):
    save("conf/model/._mine.yaml", b"\0\5\26\7\xff")
    save("conf/model/mine.yaml", "name: a/b\r\nrevision: 1234e56\r\n".encode("utf-16"))
    config = compose(["model=mine", "cluster.env.CUDA=12.10", "train.lr=0.10"]).config
    assert (config.model.revision, config.cluster.env) == ("1234e56", {"CUDA": "12.10"})
    assert config.train.lr == 0.1
    save("conf/model/mine.yaml", "name: a/b\nprecison: fp32")
    with pytest.raises(InputError, match=r"conf/model/mine\.yaml .*model\.precison: unknown key"):
        compose(["model=mine"])


def test_a_log_that_ends_in_half_a_character_is_still_graded(save):
    for encoding in ("utf-8", "utf-16"):
        assert grade(save("log", (LOG + "é").encode(encoding)[:-1])) == KINDS["test log"].expected


def test_a_files_suffix_may_be_in_capitals(save):
    run = json.dumps({"trajectory": [], "history": TALK}).encode()
    assert [e["task_id"] for e in files.dump(save("lib-1.TRAJ.GZ", gzip.compress(run)))] == [
        "lib-1"
    ]


def test_parquet_keeps_the_digits_of_short_floats_and_loses_no_column(save):
    path, tenth = save("pool.parquet", ""), pa.array([0.1], pa.float32())
    truth = pa.StructArray.from_arrays([tenth], ["ground_truth"])
    for columns in (
        {"Question": ["Q?"], "Answer": tenth},
        {"prompt": ["Q?"], "reward_model": truth},
    ):
        pq.write_table(pa.table(columns), path)
        assert [task.spec.answer for task in files.pool(path)] == ["0.1"]
    pq.write_table(pa.table([["Q?"], ["1"], ["2"]], ["question", "answer", "answer"]), path)
    with pytest.raises(InputError, match="two columns are called 'answer'"):
        files.pool(path)
