"""Input that would expand without end gets one message and exit code 2, in little memory."""

import gzip
import re
import tracemalloc

import pytest
from support.maths import write_rows
from support.projects import call, environment

from rollbook.cli.main import main
from rollbook.config.compose import compose

HEAD = "# @package _global_\n"
MINE = "conf/experiment/mine.yaml"


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main([*map(str, words)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert len(line) < 500
        return line

    return run


CYCLES = {
    "experiment": ("experiment=mine", {MINE: "defaults: [mine]"}),
    "three files": (
        "experiment=mine",
        {
            MINE: "defaults: [b, _self_]",
            "conf/experiment/b.yaml": "defaults: [c]",
            "conf/experiment/c.yaml": "defaults: [mine.yaml]",
        },
    ),
    "arm": ("arm=mine", {"conf/arm/mine.yaml": "defaults: [mine]"}),
    "group": ("model=mine", {"conf/model/mine.yaml": "defaults: [mine]"}),
    "two groups": (
        "experiment=mine",
        {MINE: "defaults: [/model/b]", "conf/model/b.yaml": "defaults: [/experiment/mine]"},
    ),
}


@pytest.mark.parametrize("case", CYCLES)
def test_a_cycle_of_defaults_is_named(save, refusal, case):
    override, files = CYCLES[case]
    for name, text in files.items():
        save(name, HEAD + text)
    assert refusal("config", override).endswith(" -> ".join([*files, next(iter(files))]))


def multiplying(write, first="x"):
    """Ten keys, each of which holds nine references to the one before."""
    return {"a0": first} | {f"a{n}": write(f"a{n - 1}") for n in range(1, 11)}


MULTIPLYING = {
    "strings": multiplying(lambda key: f"'{f'${{tasks.options.{key}}}' * 9}'"),
    "relative": multiplying(lambda key: f"'{f'${{.{key}}}' * 9}'", "''"),
    "lists": multiplying(lambda key: f"[{','.join([repr(f'${{..{key}}}')] * 9)}]"),
    "resolvers": multiplying(lambda key: f"'{f'${{oc.select:tasks.options.{key}}}' * 9}'"),
    "long text": {"a": "x" * 20_000, "b": f"'{'${.a}' * 100}'"},
}


@pytest.mark.parametrize("place", ["file", "overrides"])
@pytest.mark.parametrize("case", MULTIPLYING)
def test_interpolations_that_multiply_are_refused(save, refusal, case, place):
    options = MULTIPLYING[case]
    words = ["tasks.source=a:b", *(f"+tasks.options.{k}={v}" for k, v in options.items())]
    if place == "file":
        lines = "".join(f"    {key}: {value}\n" for key, value in options.items())
        save(MINE, f"{HEAD}tasks:\n  source: a:b\n  options:\n{lines}")
        words = ["experiment=mine"]
    assert re.search(r"interpolations multiply .* at \$\{.*a\d*\}", refusal("config", *words))


def test_lists_that_hold_each_other_are_refused(save, refusal):
    save(MINE, HEAD + "a: ['${b}']\nb: ['${a}']")
    assert "conf: " in refusal("config", "experiment=mine")


def test_each_arm_may_use_the_whole_allowance_of_interpolations(save):
    text = "${train.steps}" * 800
    save(MINE, f"{HEAD}train: {{steps: 1}}\ntasks: {{source: 'a:b', options: {{a: '{text}'}}}}")
    arms = compose(["experiment=mine", "train.steps=2,3"]).arms
    assert [arm.tasks.options["a"] for arm in arms.values()] == ["2" * 800, "3" * 800]


def test_a_grid_with_no_end_is_refused(save, refusal):
    assert "limit of 10,000 arms" in refusal("config", "train.steps=range(1,1000000000)")


STARTS = {
    "pool.jsonl": b'{"answer": 1, "question": "',
    "pool.csv.gz": b"answer,question\n1,",
    "pool.json.gz": b'[\n{"answer": 1, "question": "',
    "predictions.jsonl.gz": b'{"instance_id": 1, "response": "',
    "dump.jsonl.gz": b'{"score": 1, "input": "", "output": "',
    "dump.json.gz": b'{"score": 1, "input": "", "output": "',
}


@pytest.mark.parametrize("name", STARTS)
def test_a_line_of_a_gibibyte_is_refused_in_a_fraction_of_that(save, refusal, name):
    if name.endswith(".gz"):
        path = save(name, gzip.compress(STARTS[name]) + gzip.compress(b"a" * (1 << 20)) * 1024)
    else:
        with (path := save(name, STARTS[name])).open("ab") as file:
            file.truncate(1 << 30)
    pool = write_rows(save("good.jsonl", ""), [{"id": 1, "question": "Q?", "answer": 1}])
    words = {
        "pool": ["grade", "--tasks", path, "--predictions", pool],
        "predictions": ["grade", "--tasks", pool, "--predictions", path],
        "dump": ["import", path, "--out", "out"],
    }[name.partition(".")[0]]
    refusal(words[0], *["missing" if word == path else word for word in words[1:]])  # Imports.
    tracemalloc.start()
    try:
        said = refusal(*words)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert re.search(f"{name}.*than the limit of 134,217,728", said)
    assert peak < 300 << 20


def test_a_file_within_the_limits_that_outgrows_memory_gets_one_line(save):
    rows = gzip.compress(b'{"question": "%s", "answer": 1},\n' % (b"a" * (1 << 20))) * 1024
    path = save("pool.json.gz", gzip.compress(b"[\n") + rows + gzip.compress(b"{}]"))
    capped = ("sh", "-c", 'ulimit -d 700000; exec "$@"', "sh", "rollbook")
    env = environment(OPENBLAS_NUM_THREADS="1")  # Each thread's buffer would count.
    done = call(".", *capped, "pool", f"tasks.path={path.name}", code=1, env=env)
    assert done.stderr.splitlines()[-1].startswith("error: out of memory")
