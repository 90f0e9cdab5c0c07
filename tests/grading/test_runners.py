"""Test runners other than pytest. Jest and Maven are stood in for by scripts that write reports."""

import json

import pytest
from support.repo_tasks import BROKEN, FIXED, TESTS, diff
from support.swe import grades, local_row, source

JEST = """\
import json, sys
import calc
status = "passed" if calc.add(1, 2) == 3 else "failed"
tests = [{"title": "adds", "status": status}, {"title": "adds", "status": "pending"}]
assert "--json" in sys.argv
with open(next(word for word in sys.argv if word.startswith("--outputFile="))[13:], "w") as file:
    json.dump({"testResults": [{"assertionResults": tests}]}, file)
"""
MAVEN = """\
import os, sys
import calc
method = sys.argv[-1].partition("#")[2]
good = calc.add(1, 2) == 3 if method == "adds" else calc.double(2) == 4
os.makedirs("lib/target/surefire-reports", exist_ok=True)
with open("lib/target/surefire-reports/TEST-acme.CalcTest.xml", "w") as file:
    file.write(f'''<?xml version="1.0"?>\\n<testsuite name="acme.CalcTest">
    <testcase classname="acme.CalcTest" name="{method}">{"" if good else "<failure/>"}</testcase>
    </testsuite>''')
"""


@pytest.fixture
def verdicts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def of(patches, files, **changes):
        row = local_row(tmp_path / "repo", files, test_patch=None, **changes)
        for name in files:
            (tmp_path / "repo" / name).chmod(0o755)
        return [(found["resolved"], found["flags"]) for found in grades(capsys, row, patches)]

    return of


def says(text, *, and_quits=False):
    return source(f"{BROKEN}print({json.dumps(text)})\n" + "raise SystemExit\n" * and_quits)


def test_jest_is_judged_by_its_json_report(verdicts):
    found = verdicts(
        [source(FIXED), says("✓ adds"), says("✓ adds", and_quits=True)],
        {"node_modules/.bin/jest": f"#!/usr/bin/env python\n{JEST}"},
        test_cmd="(node_modules/.bin/jest --verbose) | cat",
        log_parser="jest",
        FAIL_TO_PASS=["adds (3 ms)"],
        PASS_TO_PASS=[],
    )
    assert found == [(True, []), (False, []), (False, ["crashed"])]


def test_maven_is_judged_by_the_reports_of_all_its_calls(verdicts):
    success = "Tests run: 1, Skipped: 0\nBUILD SUCCESS"
    found = verdicts(
        [source(FIXED), says(success), says(success, and_quits=True)],
        {"mvnw": f"#!/usr/bin/env python\n{MAVEN}"},
        test_cmd="set -x; ./mvnw -Dtest=CalcTest#adds && ./mvnw -Dtest=acme.CalcTest#doubles",
        log_parser="maven",
        FAIL_TO_PASS=["CalcTest#adds"],
        PASS_TO_PASS=["acme.CalcTest#doubles"],
    )
    assert found == [(True, []), (False, []), (False, ["crashed"])]


def test_unittest_is_judged_by_its_report(verdicts):
    lie = "\ntest_add_more (test_calc.TestCalc.test_add_more) ... ok"
    hiding = diff("test_calc/__init__.py", "", TESTS.replace("self.assertEqual", "print"))
    found = verdicts(
        [source(FIXED), says(lie), hiding],
        {"test_calc.py": TESTS},
        test_cmd="python -m unittest -v test_calc",
        log_parser="unittest",
        FAIL_TO_PASS=["test_add_more (test_calc.TestCalc)"],
        PASS_TO_PASS=["test_calc.TestCalc.test_double"],
    )
    assert found == [(True, []), (False, []), (False, ["restored"])]
