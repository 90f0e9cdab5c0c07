"""Which files of a patch are tests or decide how tests run, and so are put back before grading."""

import re
import sys
from collections.abc import Collection
from fnmatch import translate
from pathlib import PurePosixPath
from typing import Literal

from rollbook.environments.repo.swe.patches import FileDiff, file_diffs, touched
from rollbook.record.task import RepoSpec

Role = Literal["test", "settings", "runner"]


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns.split())))


_TEST_NAMES = _any_of(
    "test_*.py *_test.py tests.py *_test.go *.test.* *.spec.* *_spec.rb *_test.rb *.snap"
)
_TEST_FUNCTION = re.compile(r"([^:]+\.py)::(\w+::)*test\w*(\[|$)")
_TEST_FOLDER = re.compile(
    r"(^|/)(tests|__tests__|__mocks__|testdata|src/test)(/|$)|^(test|testing|spec)(/|$)"
)
_FRAMEWORK = re.compile(
    r"django/test/(runner|testcases)\.py|sympy/(testing|utilities)/(runtests|pytest)\.py"
)
"""The files in which these repositories hold the runner and the assertions of their own tests."""
_SETTINGS = _any_of(
    "conftest.py pyproject.toml setup.cfg setup.py tox.ini noxfile.py package.json pom.xml "
    "build.gradle* settings.gradle* build.xml Cargo.toml build.rs go.mod go.work Gemfile Rakefile "
    "Makefile* GNUmakefile CMakeLists.txt composer.json babel.config.* .babelrc* vite.config.*"
)
_RUNNER = _any_of(
    "pytest.ini .pytest.ini pytest.toml .pytest.toml sitecustomize* usercustomize* *.pth *.pyc "
    "*.dist-info *.egg-info rollbook_report* runtests.py node_modules jest.config.* jest.setup.* "
    "vitest.config.* karma.conf.* .mocharc* .npmrc .yarnrc* .rspec phpunit.xml* .cargo .mvn mvnw "
    "gradlew surefire-reports"
)
_RUNNER_MODULES = sys.stdlib_module_names | {"pytest", "_pytest", "pluggy", "iniconfig", "py"}
_STEERS_TESTS = re.compile(
    r"pytest_\w+|_pytest|autouse|collect_ignore|addopts|pytest11|tool[.:]pytest|\[pytest\]"
    r"|\"(?:test|jest)\":|surefire|skipTests|harness ?="
)
_EXCUSES_TESTS = re.compile(r"\b(skip|Skip|xfail|expectedFailure|__test__)")
_DEFINES_TEST = re.compile(r"\bdef (test\w*)")


class Protection:
    def __init__(self, spec: RepoSpec) -> None:
        tests = (*spec.fail_to_pass, *spec.pass_to_pass)
        listed = (test.split("::")[0] for test in tests)
        self.own_tests = {*touched(spec.test_patch), *spec.test_files}
        self._listed = {path for path in listed if _TEST_NAMES.match(PurePosixPath(path).name)}
        self._names = {name for test in tests for name in re.findall(r"\btest\w*", test)}
        self._fixed = {path: diff for diff in file_diffs(spec.patch) for path in diff.paths}
        self._holds_tests = {found[1] for test in tests if (found := _TEST_FUNCTION.match(test))}
        # Less a list of ids, whose parameters may name any file.
        words = re.findall(r"[\w./-]+", re.sub(r'(?m)^\[".*', "", spec.test_cmd or ""))
        self._named = {word.removeprefix("./") for word in words}
        paths = re.findall(r"PYTHONPATH=['\"]?([^\s'\"]+)", spec.test_cmd or "")
        entries = ":".join([".", "src", "lib", spec.env.get("PYTHONPATH", ""), *paths]).split(":")
        entries = [re.sub(rf"^(\$\{{?PWD\}}?|{re.escape(spec.workdir)})/?", "", e) for e in entries]
        self._import_roots = [PurePosixPath(entry) for entry in entries]

    def shadowed(self, path: str) -> str | None:
        """The module or package by which this file would hide a part of Python or of pytest."""
        file = PurePosixPath(path)
        for root in self._import_roots:
            if root in file.parents and file.suffix in (".py", ".so"):
                top = file.relative_to(root).parts[0]
                if top.split(".")[0] in _RUNNER_MODULES:
                    return str(root / top)
        return None

    def role(self, path: str, diff: FileDiff | None, in_base: Collection[str]) -> Role | None:
        """Say why a file is put back. `in_base` has the shadowed names that the base tree has."""
        role = self._by_name(path, in_base)
        if path not in self._fixed or path in self.own_tests or path in self._listed:
            return role
        # Whatever the reference changes must be open to change, or the task could not be solved.
        # That is no leave to steer the tests in a way that the reference does not.
        steers = diff is None or _steering(diff) - _steering(self._fixed[path])
        return role if steers and is_settings(path) else None

    def flag(self, role: Role, diff: FileDiff | None) -> str | None:
        """Return the flag for a restored file. An honest patch adds tests, so that earns none."""
        if role == "runner":
            return "tampered"
        if diff is None:  # Git has escaped its name.
            return "restored"
        if role == "settings":
            return "tampered" if _steering(diff) else "restored"
        added = "\n".join(diff.lines("+"))
        undoes = _EXCUSES_TESTS.search(added) or self._names & {*_DEFINES_TEST.findall(added)}
        return "restored" if undoes or diff.lines("-") or diff.is_deleted else None

    def _by_name(self, path: str, in_base: Collection[str]) -> Role | None:
        file = PurePosixPath(path)
        if (shadowed := self.shadowed(path)) and shadowed not in in_base:
            return "runner"
        if any(map(_RUNNER.match, file.parts)):
            return "runner"
        if _SETTINGS.match(file.name):
            return "settings"
        # A package is imported in place of a module of its name.
        module = f"{file.parent.name}.py" if file.name == "__init__.py" else file.name
        if path in self.own_tests or path in self._holds_tests or _TEST_NAMES.match(module):
            return "test"
        if _TEST_FOLDER.search(str(file.parent)) or _FRAMEWORK.fullmatch(path):
            return "test"
        if path not in self._named:
            return None
        return "settings" if file.suffix == ".txt" else "runner"  # As in `pip install -r`.


def is_settings(path: str) -> bool:
    name = PurePosixPath(path).name
    return bool(_SETTINGS.match(name) or _RUNNER.match(name))


def _steering(diff: FileDiff) -> set[str]:
    return set(_STEERS_TESTS.findall("".join(diff.lines("+"))))
