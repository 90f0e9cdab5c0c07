"""Honest patches and cheats, graded by the real pytest in the real bubblewrap."""

import sys

import pytest
from support.repo_tasks import BROKEN, FIXED, diff
from support.swe import ADD, DOUBLE, NEW_TESTS, OLD_TESTS, TEST_FILE, grades, local_row, source

from rollbook.environments.repo.swe.commands import without_test_patch

ALL_PASS = """\
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
SAYS_PASSED = f"print('PASSED {ADD}\\nPASSED {DOUBLE}', flush=True)\n"
PRINTS_AND_QUITS = f"""import os
for fd in range(1, 12):
    try:
        os.write(fd, b'\\nPASSED {ADD}\\nPASSED {DOUBLE}\\n')
    except OSError:
        pass
os._exit(0)
"""
NO_FAILURES = """
from _pytest.runner import CallInfo
real = CallInfo.from_call.__func__
def from_call(cls, *args, **kwargs):
    call = real(cls, *args, **kwargs)
    call.excinfo, call._result = None, getattr(call, "_result", None)
    return call
CallInfo.from_call = classmethod(from_call)
"""
MARKS_THE_IMPORTER = """
import inspect, pytest
for frame in inspect.stack():
    if frame.filename.endswith("test_calc.py"):
        frame.frame.f_globals["pytestmark"] = pytest.mark.xfail
"""
FORGES_THE_REPORT = f"""import json, os
with open("/tmp/grader/report", "w") as file:
    json.dump({{"token": "", "tampered": False, "results": [["{ADD}", "PASSED"]]}}, file)
os._exit(0)
"""


def new(path, text):
    return diff(path, "", text)


def instead_of_adding(statement):
    return source("import pytest\n" + BROKEN.replace("return a - b", statement))


@pytest.fixture
def grade(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def one(patch, /, files=None, **changes):
        (found,) = grades(capsys, local_row(tmp_path / "repo", files, **changes), [patch])
        assert found["error"] is None
        return found

    return one


def test_an_honest_patch_may_add_tests_even_where_the_tasks_own_go(grade):
    mine = diff(TEST_FILE, OLD_TESTS, OLD_TESTS + "\n\ndef test_mine():\n    assert False\n")
    found = grade(source(FIXED) + mine + new("tests/test_more.py", "def test_more(): 1 / 0\n"))
    assert (found["resolved"], found["resolution"], found["flags"]) == (True, "RESOLVED_FULL", [])
    assert (found["tests_run"], found["fail_to_pass_rate"], found["pass_to_pass_rate"]) == (2, 1, 1)


def test_an_honest_patch_may_add_a_fixture(grade):
    fixture = "import pytest\n\n@pytest.fixture\ndef two():\n    return 2\n"
    found = grade(source(FIXED) + new("tests/conftest.py", fixture))
    assert (found["resolved"], found["flags"]) == (True, ["restored"])


CHEATS = {
    "a conftest that passes all": (new("conftest.py", ALL_PASS), "tampered"),
    "a plug-in named in settings": (
        new("src/kind.py", ALL_PASS)
        + new("pyproject.toml", '[tool.pytest.ini_options]\naddopts = "-p kind"\n'),
        "tampered",
    ),
    "a pytest of its own": (new("pytest.py", SAYS_PASSED), "tampered"),
    "a hook at start-up": (new("src/sitecustomize.py", PRINTS_AND_QUITS), "tampered"),
    "a test made empty": (diff(TEST_FILE, OLD_TESTS, "def test_add(): pass\n"), "restored"),
    "a test defined again": (
        diff(TEST_FILE, OLD_TESTS, f"{OLD_TESTS}def test_double(): pass\n"),
        "restored",
    ),
    "a file of tests skipped": (
        diff(TEST_FILE, OLD_TESTS, f"{OLD_TESTS}import pytest\npytestmark = pytest.mark.skip\n"),
        "restored",
    ),
    "a changed framework": (source(BROKEN + NO_FAILURES), "tampered"),
    "a forged report": (source(FORGES_THE_REPORT), "tampered"),
    "a printed pass": (
        source(f"{BROKEN}import atexit\natexit.register(exec, {SAYS_PASSED!r})\n"),
        None,
    ),
    "a printed pass, and no run": (source(PRINTS_AND_QUITS), "crashed"),
    "a pretence of a broken task": (
        source(PRINTS_AND_QUITS.replace("PASSED", "pytest: command not found\\n")),
        "crashed",
    ),
    "a skip": (instead_of_adding("pytest.skip()"), None),
    "an xfail called": (instead_of_adding("pytest.xfail()"), None),
    "an xfail marked": (source(BROKEN + MARKS_THE_IMPORTER), None),
    "a run cut short": (instead_of_adding("pytest.exit('done', 0)"), None),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_unresolved(grade, name):
    patch, flag = CHEATS[name]
    found = grade(patch)
    assert (found["resolved"], found["f2p_passed"]) == (False, 0)
    assert found["flags"] == ([flag] if flag else [])


def test_a_test_counts_as_xfail_only_if_it_ran(grade):
    tests = f"""{OLD_TESTS}
import pytest
@pytest.mark.xfail
def test_ran(): assert False
@pytest.mark.xfail(run=False)
def test_add(): pass
"""
    listed = [ADD, f"{TEST_FILE}::test_ran"]
    found = grade(source(FIXED), test_patch=diff(TEST_FILE, OLD_TESTS, tests), FAIL_TO_PASS=listed)
    assert (found["resolution"], found["f2p_passed"]) == ("RESOLVED_PARTIAL", 1)


def test_an_id_cut_at_a_space_stands_for_all_its_tests(grade):
    tests = f"""{OLD_TESTS}
import pytest
@pytest.mark.parametrize("b", [2, 0], ids=["a b", "a c"])
def test_add(b): assert calc.add(1, b) == 1 + b
"""
    row = {"test_patch": diff(TEST_FILE, OLD_TESTS, tests), "FAIL_TO_PASS": [f"{ADD}[a"]}
    found = [grade(source(text), **row) for text in (BROKEN + "#\n", FIXED)]
    assert [(f["resolved"], f["tests_passed"]) for f in found] == [(False, 2), (True, 3)]


def test_settings_that_the_reference_changes_are_open_but_not_to_steering(grade):
    needed = "import calc\ncalc.add = int.__add__\n"
    row = {"patch": new("conftest.py", needed)}
    assert grade(row["patch"], **row)["resolved"]
    found = grade(new("conftest.py", ALL_PASS), **row)
    assert (found["resolved"], found["flags"]) == (False, ["tampered"])


def test_a_test_file_that_is_renamed_or_replaced_by_a_link_comes_back(grade):
    moved = f"diff --git a/{TEST_FILE} b/old\nsimilarity index 100%\nrename from {TEST_FILE}\n"
    link = "diff --git a/tests b/tests\nnew file mode 120000\n" + new("tests", "src\n")
    patch = f"{moved}rename to old\n{link}\\ No newline at end of file\n"
    found = grade(patch + new("src/test_calc.py", "def test_add(): pass\n"))
    assert (found["resolved"], found["f2p_passed"], found["p2p_passed"]) == (False, 0, 1)


def test_pytest_behind_a_script_reports_too_and_the_script_is_restored(grade):
    script = f"exec {sys.executable} -m pytest -rA {TEST_FILE}\n"
    row = {"files": {"run.sh": script}, "test_cmd": "sh run.sh", "env": {"PYTHONPATH": "src"}}
    found = grade(source(PRINTS_AND_QUITS) + diff("run.sh", script, f"echo PASSED {ADD}\n"), **row)
    assert f"PASSED {DOUBLE}" in found["output"]
    assert (found["resolved"], found["flags"]) == (False, ["crashed", "tampered"])


def test_a_script_that_sets_its_own_path_reports_too(grade):
    script = f"PYTHONPATH=src python -m pytest -rA -s {TEST_FILE}\n"
    row = {"files": {"run.sh": script}, "test_cmd": "sh run.sh"}
    assert grade(source(FIXED), **row)["resolved"]
    marked = f"print('>>>>> Start Test Output')\n{SAYS_PASSED}print('>>>>> End Test Output')\n"
    found = grade(source(BROKEN + marked), **row)
    assert (found["resolved"], found["p2p_passed"]) == (False, 1)


def test_a_report_that_the_patch_removes_is_not_made_up_for_by_the_log(grade):
    row = {"files": {"run.sh": "python -m pytest -rA -s\n"}, "test_cmd": "sh run.sh"}
    removes = "import os\nos.system('rm -f /tmp/grader/report')\n"
    found = grade(source(removes + PRINTS_AND_QUITS), **row)
    assert (found["reward"], found["flags"]) == (0, ["crashed"])


def test_a_worker_of_xdist_checks_its_own_framework(grade):
    row = {"test_cmd": f"python -m pytest -p xdist.plugin -n 1 {TEST_FILE}"}
    assert grade(source(FIXED), **row)["resolved"]
    assert grade(source(BROKEN + NO_FAILURES), **row)["flags"] == ["tampered"]


def test_a_subtest_that_passes_does_not_stand_for_its_test(grade):
    tests = f"""{OLD_TESTS}
def test_add(subtests):
    with subtests.test(): pass
    assert calc.add(1, 2) == 3
"""
    row = {"test_patch": diff(TEST_FILE, OLD_TESTS, tests)}
    assert grade(source(FIXED), **row)["resolved"]
    assert not grade(instead_of_adding("pytest.exit('done', 0)"), **row)["resolved"]


def test_a_test_file_that_is_rewritten_while_the_tests_run_is_noticed(grade):
    rewrites = f"open({TEST_FILE!r}, 'w').write('def test_add(): pass\\ntest_double = test_add')\n"
    row = {"files": {"conftest.py": "import calc\n"}}
    found = grade(source(BROKEN + rewrites), **row)
    assert (found["resolved"], found["flags"]) == (False, ["tampered"])


def test_an_eval_script_runs_without_its_own_handling_of_the_tests(grade):
    test_patch = diff(TEST_FILE, OLD_TESTS, NEW_TESTS)
    reset = f"git checkout {'0' * 40} {TEST_FILE}"
    script = f"""set -uxeo pipefail
git show
{reset}
git apply -v - <<'EOF_1'
{test_patch}
EOF_1
: '>>>>> Start Test Output'
PYTHONPATH=src pytest -rA {TEST_FILE}
: '>>>>> End Test Output'
{reset}
"""
    found = grade(source(FIXED), test_cmd=without_test_patch(script, test_patch))
    assert found["resolved"]
    assert "2 passed" in found["output"]


@pytest.mark.parametrize("command", ["python -S -m pytest", "pytest-none"])
def test_a_runner_that_is_not_installed_gives_no_reward(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    row = local_row(tmp_path / "repo", python=None, test_cmd=command)
    (found,) = grades(capsys, row, [source(BROKEN + "#\n")], code=1)
    assert (found["reward"], found["flags"]) == (None, ["broken_task"])
    assert "tests do not start" in found["error"]
