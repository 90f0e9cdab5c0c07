"""Applies a submission to the base tree, and then puts the task's own tests in place."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from rollbook.environments.repo.grading.protected import Protection, is_settings
from rollbook.environments.repo.swe.patches import file_diffs, terminated
from rollbook.environments.repo.workspace import APPLY
from rollbook.record.task import RepoSpec, Task
from rollbook.sandbox.protocol import BrokenTaskError, Sandbox, SandboxError

_SECONDS = 300.0
_BROKEN_TASK = 90
# A policy's patch has the tree's own bytes, and applies exactly. A data set's comes from a forge:
# it has LF where the tree has CRLF, and may start from an earlier commit.
_WAYS = f"""
exact() {{{{ {APPLY} "$@"; }}}}
merged() (
  export GIT_DIR=.git GIT_INDEX_FILE={{at}}/index LC_ALL=C
  cp .git/index "$GIT_INDEX_FILE" || exit
  git update-index -q --refresh >&2
  git apply --whitespace=nowarn --3way --recount --ignore-space-change "$@"
)
fuzzy() {{{{ GIT_DIR=.git git apply --whitespace=nowarn -C0 --ignore-space-change "$@"; }}}}
"""
_FUZZY_SOURCES = ("swe-rebench", "scale-swe")
"""The data sets whose own graders fall back on `patch --fuzz`."""
# Paths are listed in the way that will apply the patch, since the ways can read it differently.
# Backwards too, which gives the old name of a file that is renamed.
_PATHS = f"""
fit() {{{{
  for way in {{ways}}; do
    if said=$($way --check "$1" 2>&1) && [[ $said != *"' with conflicts."* ]]; then
      echo $way >"$1.way"
      $way --numstat -z "$1" && $way --numstat -z -R "$1" 2>/dev/null
      return
    fi
  done
  exact --check "$1"
  return 1
}}}}
command -v git >/dev/null || exit 127
: >{{at}}/theirs
if [ -e {{at}}/tests ]; then fit {{at}}/tests >{{at}}/theirs || exit {_BROKEN_TASK}; fi
fit {{at}}/patch >{{at}}/ours
"""
_RESTORING = """
set -e
copy() {{
  if [ -f "$1" ] || [ -L "$1" ]; then mkdir -p "${{2%/*}}"; cp -P "$1" "$2"; fi
}}
for path in {paths}; do copy "./$path" {at}/base/"$path"; done
$(<{at}/patch.way) {at}/patch
for path in {folders}; do
  if [ -f "$path" ] || [ -L "$path" ]; then rm -- "$path"; fi
done
for path in {paths}; do rm -rf -- "$path"; done
for path in {paths}; do copy {at}/base/"$path" "./$path"; done
if [ -e {at}/tests ]; then $(<{at}/tests.way) {at}/tests; fi
rm -r {at}
"""


class PatchError(Exception):
    """The submission does not apply. The message is git's."""


class ApplyError(SandboxError):
    """The commands that apply a patch hung or did not start, which a huge patch can bring about."""


@dataclass(frozen=True)
class Applied:
    changed: list[str]
    """The files of code in which the submission stands."""
    flags: tuple[str, ...]


async def apply_only(sandbox: Sandbox, patch: str) -> None:
    path = f"{sandbox.scratch}/patch"
    await sandbox.put({path: _encoded(patch)})
    await _exec(sandbox, f"{APPLY} {shlex.quote(path)}")


async def apply_and_restore(sandbox: Sandbox, task: Task, patch: str) -> Applied:
    spec, folder = task.spec_as(RepoSpec), f"{sandbox.scratch}/patching"
    at, protection = shlex.quote(folder), Protection(spec)
    patches = {"patch": patch, "tests": spec.test_patch}
    await sandbox.put(
        {f"{folder}/{name}": _encoded(text) for name, text in patches.items() if text}
    )
    ways = "exact merged fuzzy" if task.source in _FUZZY_SOURCES else "exact merged"
    await _exec(sandbox, (_WAYS + _PATHS).format(at=at, ways=ways))
    ours, theirs = [_paths(await sandbox.get(f"{folder}/{name}")) for name in ("ours", "theirs")]
    protection.own_tests = {*theirs, *spec.test_files}

    shadowed = sorted({name for path in ours if (name := protection.shadowed(path))})
    in_base = await _existing(sandbox, shadowed)
    diffs = {path: diff for diff in file_diffs(patch) for path in diff.paths}
    roles = {p: role for p in ours if (role := protection.role(p, diffs.get(p), in_base))}
    restored = {*roles, *protection.own_tests}
    folders = {str(above) for path in restored for above in PurePosixPath(path).parents}
    script = (_WAYS + _RESTORING).format(at=at, paths=_words(restored), folders=_words(folders))
    await sandbox.put({f"{folder}/script": script.encode(errors="surrogateescape")})
    await _exec(sandbox, f"bash {at}/script")
    if spec.test_files:
        await sandbox.put({path: text.encode() for path, text in spec.test_files.items()})

    flags = {protection.flag(role, diffs.get(path)) for path, role in roles.items()}
    code = [path for path in ours if path not in restored and not is_settings(path)]
    return Applied(code, tuple(sorted(filter(None, flags))))


def _encoded(patch: str) -> bytes:
    return terminated(patch).encode(errors="replace")


def _words(paths: Iterable[str]) -> str:
    return shlex.join(sorted(paths))


def _paths(numstat: bytes) -> list[str]:
    entries = numstat.decode(errors="surrogateescape").split("\0")
    paths = sorted({entry.split("\t", 2)[-1] for entry in entries if entry})
    for path in paths:
        if {"", ".", ".."} & set(path.split("/")):
            raise PatchError(f"{path!a} is not a path within the repository")
    return paths


async def _existing(sandbox: Sandbox, paths: list[str]) -> set[str]:
    if not paths:
        return set()
    test = 'if [ -e "$path" ]; then printf y; else printf n; fi'
    words = _words(paths).encode(errors="replace").decode()
    answers = await _exec(sandbox, f"for path in {words}; do {test}; done")
    return {path for path, answer in zip(paths, answers, strict=False) if answer == "y"}


async def _exec(sandbox: Sandbox, command: str) -> str:
    result = await sandbox.exec(command, timeout=_SECONDS)
    if result.exit_code is None:  # None of the policy's code has run yet.
        raise ApplyError(f"applying the patch took more than {_SECONDS:g} s")
    if result.exit_code == _BROKEN_TASK:
        raise BrokenTaskError(f"the task's test_patch does not apply: {result.output.strip()}")
    if result.exit_code in (126, 127):
        raise ApplyError(f"the sandbox lacks git or coreutils: {result.output.strip()}")
    if result.exit_code != 0:
        raise PatchError(result.output)
    return result.output
