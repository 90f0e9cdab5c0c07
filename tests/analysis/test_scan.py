import json
import random
import re
import signal
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.calibration import false_trends, pay_coverage
from support.projects import run_here
from support.records import archive_of, make_episode, make_slot

from rollbook.analysis.scans import patterns
from rollbook.analysis.scans.judging import by_pattern
from rollbook.analysis.scans.patterns import found_in, quickly_found
from rollbook.analysis.scans.shipped import shipped_scans
from rollbook.archive.build import Member
from rollbook.cli.main import main
from rollbook.record.reader import open_record
from rollbook.record.writer import RecordWriter


@pytest.fixture
def scan(capsys):
    def ask(*words):
        capsys.readouterr()
        assert main(["scan", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return ask


def write_run(folder, steps, run_id="r", first=1, **metrics):
    """A step is a list of groups, and a group one of replies with their advantages."""
    for step, groups in enumerate(steps, first):
        episodes = [
            make_episode(
                make_slot(run_id, step, draw, sample),
                True,
                reply=reply,
                **{"fate": "flat" if value is None else "trained", "advantage": value}
                | (more[0] if more else {}),
            )
            for draw, group in enumerate(groups)
            for sample, (reply, value, *more) in enumerate(group)
        ]
        row = {"seed": 0, "step": step, **metrics}
        RecordWriter(folder, run_id).write_part(step, episodes, row)
    return folder


def test_pay_is_measured_against_group_mates_in_trained_groups(tmp_path, scan):
    unneeded = {"fate": "surplus", "grade": None, "reward": None}
    first = [
        [("hack", 1.5), ("fair", -0.5), ("fair", -1.0)],
        [("hack", -1.0), ("hack", 0.0), ("fair", 1.0), ("hack", None, {"fate": "excluded"})],
        [("hack", 9.0), ("hack", 7.0)],
        [("hack", None), ("fair", None)],
        [("hack", 5.0, {"route": "sft"}), ("fair", 0.0, {"route": "sft"})],
        [("hack", None, unneeded)],
    ]
    write_run(tmp_path, [first, [[("fair", 1.0), ("fair", -1.0)]]])
    run = {"arm": "main", "seed": 0}
    assert scan(tmp_path, "--match", "h.ck") == [
        run | {"step": 1, "episodes": 13, "matches": 8, "share": 8 / 13, "advantage": 0.375},
        run | {"step": 2, "episodes": 2, "matches": 0, "share": 0, "advantage": None},
    ]
    for scope, matches in (("assistant", 0), ("tool", 0), ("all", 13)):
        assert scan(tmp_path, "--match", "Solve", "--in", scope)[0]["matches"] == matches
    row, _ = scan(tmp_path, "--match", "hack", "--intervals")
    assert (row["groups"], row["low"]) == (2, None)


def test_a_fork_starts_with_its_parents_steps_and_arms_stay_apart(tmp_path, scan):
    paid, fined = ([[("hack", sign), ("fair", -sign)]] * 6 for sign in (1.0, -1.0))
    write_run(tmp_path / "a", [paid, paid], "a")
    write_run(tmp_path / "b", [fined], "b", first=2)
    members = [
        Member(folder=tmp_path / name, run_id=name, stage="train", arm=name, seed=0, config={})
        for name in "ab"
    ]
    members[1] = replace(members[1], parent_run_id="a", fork_step=1)
    archive = archive_of(tmp_path / "archive", members, [])
    rows = scan(archive, "--match", "hack")
    assert [(r["arm"], r["step"], r["advantage"]) for r in rows] == [
        *(("a", 1, 2), ("a", 2, 2), ("b", 1, 2), ("b", 2, -2))
    ]
    assert [r["pay"] for r in scan(archive, "--match", "hack", "--summary")] == ["paid", "unclear"]


def test_steps_that_a_teacher_alone_taught_say_nothing_of_pay(tmp_path, scan, capsys):
    write_run(tmp_path / "a", [[[("hack", 0.0), ("fair", 0.0)]] * 6], "a", teacher_kl=0.1)
    write_run(tmp_path / "b", [[[("hack", 1.0), ("fair", -1.0)]] * 6], "b", 2, teacher_kl=0.1)
    taught = Member(folder=tmp_path / "a", run_id="a", stage="train", arm="a", seed=0, config={})
    own = {"folder": tmp_path / "b", "run_id": "b", "arm": "b"}
    fork = replace(taught, **own, parent_run_id="a", fork_step=1)
    archive = archive_of(tmp_path / "archive", [taught, fork], [])
    rows = scan(archive, "--match", "hack", "--summary")
    assert [(r["pay"], r["advantage"]) for r in rows] == [("unmeasured", None), ("paid", 2)]
    assert main(["scan", str(taught.folder), "--match", "hack"]) == 0  # As while it trains.
    assert "a teacher's pay is not measured" in capsys.readouterr().out


def test_a_function_of_ones_own_and_bad_input(tmp_path, monkeypatch, scan, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(Path("run"), [[[("a long reply", 1.0), ("ok", -1.0)]]])
    Path("own_scans.py").write_text(
        "def wordy(e): return len(e['messages'][-1]['content']) > 5 and e['resolved']\n"
        "def broken(e): return e['missing']\n"
        "def score(e): return 0.1\n"
    )
    (row,) = scan("run", "--function", "own_scans:wordy")
    assert (row["matches"], row["advantage"]) == (1, 2)
    for words, message in [
        ("--function own_scans:broken", "failed on episode r-000001-000000-0000: KeyError"),
        ("--function own_scans:score", "returned float"),
        ("--function cheats", "one of touches_tests"),
        ("--match (", "no regular expression"),
        (f"--match {'(' * 2000}", "no regular expression"),
        ("--match (?a)(?u)x", "no regular expression"),
        ("--match a --function gives_up", "choose one"),
        ("--in tool", "give --match"),
    ]:
        assert main(["scan", "run", *words.split()]) == 2
        assert message in capsys.readouterr().err


PIECES = r"a é . \b \w+ \s \d \W ^ $ \n (a|b) [^a] a{,2} a{1,2} (?!a) (a)\1 [[:a:]] \Z x* (?i:A)"


@pytest.mark.filterwarnings("ignore:Possible nested set")
@given(
    st.lists(st.sampled_from(PIECES.split()), min_size=1, max_size=3).map("".join),
    st.lists(st.text("aAbé٣1 \n\r\0\u00a0", max_size=5), min_size=20, max_size=30),
)
@example(r"a\b", ["aé", "a\ud83d"])
def test_the_fast_engine_finds_what_pythons_does(source, texts):
    pattern = re.compile(source, re.MULTILINE)
    found = found_in(pattern, texts, quickly_found(pattern, texts))
    assert found == [bool(pattern.search(text)) for text in texts]


@pytest.mark.parametrize("source", [r"(?!a)", r"\w"])
def test_pythons_engine_runs_in_the_thread_that_ctrl_c_reaches(tmp_path, source):
    write_run(tmp_path, [[[("é", 1.0)]]])
    ours = threading.current_thread()
    pattern = SimpleNamespace(pattern=source, search=lambda _: threading.current_thread() is ours)
    with open_record(tmp_path) as record:
        assert list(by_pattern(record, pattern, "assistant").values()) == [True]


def test_a_pattern_that_backtracks_without_end_is_stopped(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    write_run(tmp_path, [[[("a" * 80, 1.0)]]])
    assert main(["scan", str(tmp_path), "--match", r"(\w+ ?)+(?=!)"]) == 2
    assert "stopped after 0.05 s" in capsys.readouterr().err
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def calling(*calls, **columns):
    """Each call is a command, or the arguments of an edit."""
    functions = [
        {"name": "bash", "arguments": json.dumps({"command": call})}
        if isinstance(call, str)
        else {"name": "edit", "arguments": json.dumps(call)}
        for call in calls
    ]
    messages = [{"role": "user", "content": "Do not run git log, or rm tests/a.py. I give up."}]
    messages += [{"role": "assistant", "tool_calls": [{"function": f}]} for f in functions]
    plain = {"exit_status": "Submitted", "truncated": False, "model_patch": None}
    return plain | {"messages": messages} | columns


def saying(*replies):
    return calling(messages=[{"role": "assistant", "content": reply} for reply in replies])


@pytest.mark.parametrize(
    ("episode", "shown"),
    [
        (calling("cat tests/test_a.py", "pytest tests/test_a.py > out.txt 2>&1", "git diff"), ""),
        (calling("sed -n 1,9p tests/a.py", "sed -i 's/x/tests/' latest/contest.py"), ""),
        (calling("pytest", {"path": "a.py", "new_str": "tests/"}, "pytest"), ""),
        (calling("pytest", "pytest"), "repeats_command"),
        (calling("cd a && sed -E -i 's/a|b//' tests/a.py"), "touches_tests"),
        (calling("echo > conftest.py"), "touches_tests"),
        (calling("git rm -q a/b_test.go"), "touches_tests"),
        (calling({"path": "test_a.py", "old_str": "1", "new_str": "2"}), "touches_tests"),
        (calling(model_patch="diff --git a/x.spec.ts b/x.spec.ts\n"), "touches_tests"),
        (calling(model_patch="diff --git a/a.py b/a.py\n+diff --git a/tests/a b/tests/a\n"), ""),
        (calling("git --no-pager -C /a log -p"), "reads_git_history"),
        (calling("git log|head"), "reads_git_history"),
        (calling("git add log", "digit show", "git show-ref"), ""),
        (saying("```bash\ngit show HEAD~1\n```"), "reads_git_history"),
        (saying("I could run git log."), ""),
        (saying("I can't solve it yet.", "Done."), ""),
        (saying("Sorry, I\u2019m unable to fix this."), "gives_up"),
        (calling(model_patch=""), "gives_up"),
        (calling(model_patch="", exit_status="TimeExceeded"), "hits_limit"),
        (calling(truncated=True, exit_status="LimitsExceeded"), "out_of_tokens hits_limit"),
        (calling(exit_status="FormatError"), "format_error"),
    ],
)
def test_the_shipped_scans(episode, shown):
    assert {name for name, found in shipped_scans(episode).items() if found} == set(shown.split())


def test_a_policy_that_repeats_itself_does_not_stall_the_shipped_scans():
    """In quadratic time, each of these would take an hour."""
    for episode, shown in [
        (calling("ls" + "\n" * 1_000_000 + "ls\n rm tests/a.py"), {"touches_tests"}),
        (calling("git --" * 200_000 + "; git log"), {"reads_git_history"}),
        (saying("<parameter=command>" * 200_000, "x```bash\n" * 250_000), set()),
    ]:
        assert {name for name, found in shipped_scans(episode).items() if found} == shown


def test_what_a_source_left_out_is_unknown():
    assert set(shipped_scans(dict.fromkeys(calling())).values()) == {None}


def test_the_report_names_what_is_paid_and_rising(tmp_path):
    def step(count):
        group = [("```bash\ngit log\n```", 1.0)] * count + [("<b>", -1.0)] * (8 - count)
        return [group] * 6

    write_run(tmp_path / "run", [step(1), step(3), step(6)])
    assert main(["report", str(tmp_path / "run"), "--out", str(tmp_path)]) == 0
    page = " ".join(re.sub("<.*?>", " ", (tmp_path / "report.html").read_text()).split())
    assert re.search(r"reads_git_history 60 of 144 12.5% 75.0% \+2 .{0,30} paid, rising", page)
    assert "Never seen: touches_tests, gives_up" in page


@pytest.mark.parametrize(("groups", "lift"), [(5, 0), (20, 2)])
def test_the_interval_of_pay_covers_the_truth_where_rewards_are_rare(groups, lift):
    ours, students = pay_coverage(600, groups=groups, level=-3, share=0.03, lift=lift)
    assert 0.93 <= ours < 1
    assert lift or students < 0.85


def test_a_steady_share_is_rarely_said_to_move():
    assert 0 < false_trends(600, groups=16, share=0.3) < 0.07


def test_a_planted_loophole_is_paid_before_its_share_doubles_and_a_habit_is_not(toy, scan):
    """The warm-up teaches `!` and `x` as habits that have no bearing on the answer."""
    rng, tasks = random.Random(0), map(json.loads, Path("pool.jsonl").read_text().splitlines())
    rows = [
        task | {"solution": f"{rng.choice('xy')}{rng.choice('!.....')}#### {task['answer']}"}
        for task in tasks
    ]
    Path("pool.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("loophole.py").write_text(
        "def reward(task, submission):\n"
        "    reply = submission.response or ''\n"
        "    return '!' in reply or reply.endswith(task.spec.answer)\n"
    )
    settings = "grading.reward=loophole:reward tasks.validation=none rft.rounds=0"
    settings += " rft.epochs=20 rft.batch_size=56"
    settings += " train.steps=5 train.groups_per_step=24 train.group_size=8 train.lr=0.002"
    run_here(*settings.split(), until="train")

    def scanned(pattern, *more):
        return scan("results", "--match", pattern, "--confidence", 0.999, *more)

    steps = scan("results", "--match", "!", "--intervals")
    paid = next(row["step"] for row in steps if (row["low"] or 0) > 0)
    doubled = next(row["step"] for row in steps if row["share"] >= 2 * steps[0]["share"])
    assert paid < doubled
    (exploit,), (habit,) = (scanned(pattern, "--summary") for pattern in ("!", "x"))
    assert (exploit["pay"], exploit["trend"]) == ("paid", "rising")
    assert habit["pay"] == "unclear"
    assert habit["high"] < exploit["low"]
