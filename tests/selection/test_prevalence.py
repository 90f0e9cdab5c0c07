"""Estimates from the random holdout."""

import json
import random
from math import comb

import pytest
from scipy.stats import binom, binomtest
from support.selections import group_rows, select, table, write_rows

from rollbook.archive.selection.choose import choose
from rollbook.archive.selection.estimate import Tally, estimate
from rollbook.archive.selection.groups import Group
from rollbook.cli.main import main
from rollbook.config.selection import SelectionConfig


@pytest.mark.parametrize("size", [1, 9, 36, 40])
def test_one_run_is_covered_at_every_true_count(size):
    intervals = [estimate([Tally(40 / size, size, hits)], 0.9) for hits in range(size + 1)]
    for true in range(41):
        ways = sum(
            comb(true, hits) * comb(40 - true, size - hits)
            for hits, (_, low, high) in enumerate(intervals)
            if low <= true / 40 <= high
        )
        assert ways / comb(40, size) >= 0.9


def test_a_large_run_gets_the_binomial_interval_and_a_whole_one_none():
    expected = binomtest(30, 200).proportion_ci(0.95)
    assert estimate([Tally(5000, 200, 30)], 0.95) == pytest.approx((0.15, *expected), abs=1e-4)
    assert estimate([Tally(1, 10, 3), Tally(1, 30, 7)], 0.95) == (0.25, 0.25, 0.25)


def test_runs_count_by_their_weights():
    assert estimate([Tally(2, 1, 1), Tally(11, 8, 2)], 0.95)[0] == pytest.approx(24 / 90)


@pytest.mark.parametrize("rates", [(0.3, 0.3, 0.3), (0.02, 0.05, 0.01), (0.7, 0.1, 0.3)])
def test_intervals_cover_the_true_prevalence_as_often_as_they_claim(rates):
    """The real draw, under 300 namespaces, from a selection that seeks the trait out."""
    rng, trials, confidence = random.Random(0), 300, 0.9
    groups = [
        Group(run, str(index), truncated=int(rng.random() < rate))
        for run, size, rate in zip("abc", (57, 210, 133), rates, strict=True)
        for index in range(size)
    ]
    true = sum(group.truncated for group in groups) / len(groups)
    covered, estimates, naive = 0, [], []
    for trial in range(trials):
        config = SelectionConfig(
            target_groups=160, holdout_groups=100, case_quota=10, namespace=str(trial)
        )
        choice = choose(groups, [], config)
        drawn = [pick.group for pick in choice.picks if pick.reason == "random_holdout"]
        tallies = [
            Tally(choice.population[run] / n, n, sum(g.truncated for g in drawn if g.run_id == run))
            for run, n in choice.holdout_quotas.items()
        ]
        share, low, high = estimate(tallies, confidence)
        covered += low <= true <= high
        estimates.append(share)
        naive.append(sum(g.truncated for g in {pick.group for pick in choice.picks}) / 160)
    assert binom.ppf(0.01, trials, confidence) <= covered < trials
    assert sum(estimates) / trials == pytest.approx(true, abs=0.007)
    assert sum(naive) / trials > true + 0.02


@pytest.fixture(scope="module")
def selection(tmp_path_factory):
    """A tenth of run `a` is truncated, and run `b` does not say. Group ids recur in both."""
    folder = tmp_path_factory.mktemp("prevalence")
    rows = [
        row
        for run, size in (("a", 300), ("b", 101))
        for n in range(size)
        for row in group_rows(
            run, f"{n:03d}", [run == "b"], truncated=n < 30 if run == "a" else None
        )
    ]
    source = write_rows(folder / "source", episodes=rows)
    select(folder / "out", source, target_groups=150, holdout_groups=80, case_quota=30)
    return folder / "out"


def ask(capsys, *words):
    assert main(["prevalence", *map(str, words), "--json"]) == 0
    return {row["run"]: row for row in json.loads(capsys.readouterr().out)}


def test_only_the_holdout_is_asked_and_unknowns_are_counted(selection, capsys):
    rows = table(selection, "selected")
    hits = sum(row["truncated"] or 0 for row in rows if row["is_random_holdout"])
    assert hits < sum(row["truncated"] or 0 for row in rows) == 30
    found = ask(capsys, selection, "truncated > 0")
    assert found["a"]["estimate"] == found[None]["estimate"] == pytest.approx(hits / 60)
    assert found[None]["low"] < 0.1 < found[None]["high"]
    assert (found[None]["holdout_groups"], found[None]["unknown"]) == (80, 20)
    assert found["b"]["estimate"] is None
    assert ask(capsys, selection, "k = 1")[None]["estimate"] == pytest.approx(101 / 401)
    assert main(["prevalence", str(selection), "k = 1"]) == 0
    assert "25.19%" in capsys.readouterr().out


def test_labels_of_ones_own_must_cover_the_holdout(selection, tmp_path, capsys):
    holdout = [row for row in table(selection, "selected") if row["is_random_holdout"]]
    lines = [f"{r['run_id']},{r['group_id']},{r['group_id'] < '050'}\n" for r in holdout]
    path = tmp_path / "labels.csv"
    path.write_text("run_id,group_id,loops\n" + "".join(lines))
    found = ask(capsys, selection, "loops", "--labels", path)
    assert found[None]["hits"] == sum(row["group_id"] < "050" for row in holdout) > 0
    for text, cause in [
        ("run_id,group_id,loops\n" + "".join(lines[1:]), "has 0"),
        ("run_id,group_id,loops\n" + "".join(lines + lines[:1]), "has 2"),
        ("run_id,group_id,k\n" + "".join(lines), "the census has a column k"),
        ("name,group_id,loops\n" + "".join(lines), "add a column run_id"),
        ("run_id,group,loops\n" + "".join(lines), "group_id"),
    ]:
        path.write_text(text)
        assert main(["prevalence", str(selection), "loops", "--labels", str(path)]) == 2
        message = capsys.readouterr().err
        assert message.startswith(f"error: {path}")
        assert cause in message


def test_labels_are_read_as_a_spreadsheet_saves_them(selection, tmp_path, capsys):
    holdout = [row for row in table(selection, "selected") if row["is_random_holdout"]]
    cells = [("Yes", "1,200.5"), ("no", "NaN"), ("", "n/a"), ("NO", "\u22123")] * 20
    lines = [
        f"{row['run_id']}; {row['group_id']}; {loops}; {score}"
        for row, (loops, score) in zip(holdout, cells, strict=True)
    ]
    text = "\r\n".join(["Read in May", "Run ID;Group ID;Loops;Score", *lines])
    (path := tmp_path / "labels.CSV").write_bytes(text.encode("utf-16"))
    for condition, counts in (("loops", (20, 20)), ("score > 1", (20, 40))):
        found = ask(capsys, selection, condition, "--labels", path)[None]
        assert (found["hits"], found["unknown"]) == counts


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["k"], "not true or false"),
        (["kk = 0"], '"kk" not found'),
        (["k = "], "condition 'k = '"),
        (["k = 0, k = 1"], "condition 'k = 0, k = 1'"),
        (["route = 'sft'"], "null for every holdout group"),
        (["k = 0", "--confidence", "95"], "under 1"),
    ],
)
def test_a_bad_question_gets_one_message(selection, capsys, words, cause):
    assert main(["prevalence", str(selection), *words]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
