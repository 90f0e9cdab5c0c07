"""A result depends on the files that its plug-ins read, however they reach them."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.maths import sums, write_rows
from support.plugins import REWARD, new_process, plan, run, states, write
from support.projects import call, rows

from rollbook.cli.main import main
from rollbook.errors import InputError, RollbookError
from rollbook.pipeline.running.execute import execute
from rollbook.pipeline.slurm.snapshot import take_snapshot
from rollbook.store.manifest import read_manifest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]
PAYS = "def reward(task, given):\n    return bool(given.response) * {}\n"


@pytest.fixture
def project(toy, monkeypatch):
    write_rows(Path("pool.jsonl"), sums(12))
    with new_process(monkeypatch):
        yield toy


def write_reward(weight, head=""):
    imports = (
        "import asyncio, importlib, json, sqlite3, subprocess, sys\nfrom pathlib import Path\n"
    )
    write("marks.py", f"{imports}{dedent(head)}\n{PAYS.format(weight)}")


def pool(*overrides):
    return run(REWARD, *overrides, until="tasks").of("tasks")[0]


def reason(*overrides):
    state = states(REWARD, *overrides)["tasks"][0]
    return state.state, state.reason


def set_number(path, number):
    if path.endswith(".parquet"):
        pq.write_table(pa.table({"w": [number]}), path)
    elif path.endswith(".db"):
        with closing(sqlite3.connect(path)) as base:
            base.execute(f"PRAGMA user_version = {number}")
    else:
        write(path, f"W = {number}\nprint(W)\n" if path.endswith(".py") else str(number))


WAYS = {
    "at import": ("w.json", "W", "W = json.load(open('w.json'))"),
    "at each call": ("data/w.json", "int((Path(__file__).parent / 'data/w.json').read_text())", ""),
    "sys.path": ("lib/aide.py", "W", "sys.path.insert(0, 'lib')\nfrom aide import W"),
    "importlib": ("aide.py", "importlib.import_module('ai' + 'de').W", ""),
    "runpy": ("lib/aide.py", "runpy.run_path('lib/aide.py')['W']", "import runpy"),
    "a thread": (
        "w.json",
        "ThreadPoolExecutor().submit(lambda: json.load(open('w.json'))).result()",
        "from concurrent.futures import ThreadPoolExecutor",
    ),
    "a program": ("w.txt", "int(subprocess.check_output('cat w.txt', shell=True))", ""),
    "sqlite": ("w.db", "sqlite3.connect('w.db').execute('PRAGMA user_version').fetchone()[0]", ""),
    "pyarrow": (
        "w.parquet",
        "read_table('w.parquet')['w'][0].as_py()",
        "from pyarrow.parquet import *",
    ),
}


@pytest.mark.parametrize(("file", "weight", "head"), WAYS.values(), ids=WAYS)
def test_an_edited_file_makes_the_result_stale(file, weight, head):
    set_number(file, 1)
    write_reward(weight, head)
    pool()
    set_number("unread.json", 2)
    assert reason() == ("done", None)
    set_number(file, 2)
    assert reason() == ("stale", f"the code has changed: {file} (read by marks:reward)")


def test_a_file_or_a_folders_entry_that_appears_makes_it_stale():
    head = """
        try:
            W = int(open('override.txt').read())
        except FileNotFoundError:
            W = len(list(Path('cases').glob('*')))
    """
    write("cases/a", "")
    write_reward("W", head)
    pool()
    for new, named in (("override.txt", "override.txt"), ("cases/b", "cases/")):
        assert reason() == ("done", None)
        write(new, "2")
        assert reason() == ("stale", f"the code has changed: {named} (read by marks:reward)")
        Path(new).unlink()


def test_a_file_that_was_missing_can_be_supplied_with_no_more_ado():
    write_reward("json.load(open('w.json'))")
    with pytest.raises(RollbookError, match="FileNotFoundError"):
        pool()
    set_number("w.json", 1)
    pool()
    assert reason() == ("done", None)


def test_a_file_that_an_option_names_counts_however_it_is_read():
    set_number("w.parquet", 1)
    text = "def reward(task, given, *, files): return bool(given.response and read_table(*files))"
    write("marks.py", f"from pyarrow.parquet import read_table\n{text}\n")
    pool(option := "grading.options.files=[w.parquet]")
    set_number("w.parquet", 2)
    assert reason(option) == ("stale", "the code has changed: w.parquet (read by marks:reward)")


def test_a_source_that_yields_from_a_file_is_read_again():
    write(
        "marks.py", "import json\ndef rows():\n    yield from map(json.loads, open('pool.jsonl'))"
    )
    settings = ("tasks.path=null", "tasks.source=marks:rows")
    run(*settings, until="tasks")
    write_rows(Path("pool.jsonl"), sums(13))
    assert states(*settings)["tasks"][0].state == "stale"
    (job,) = run(*settings, "on_code_change=rebuild", until="tasks").of("tasks")
    assert rows(job.folder, "SELECT count(*) AS n FROM tasks") == [{"n": 13}]


def test_remembered_verdicts_are_used_only_with_the_files_that_gave_them():
    head = """
        def weight():
            print(file=open('calls.log', 'a'))
            return json.load(open('w.json'))
    """
    write_reward("(given.response and weight() or 0)", head)
    set_number("w.json", 1)
    assert main(["validate", "experiment=toy", REWARD]) == 0
    Path("calls.log").unlink()
    pool()
    assert not Path("calls.log").exists()
    set_number("w.json", 0)
    assert reason()[0] == "stale"
    with pytest.raises(InputError, match="validation leaves 0 training"):
        pool("on_code_change=rebuild")


def test_a_plugins_own_logs_caches_and_scratch_files_do_not_count():
    head = """
        import os, tempfile
        def weight():
            known = json.load(open('cache.json')) if Path('cache.json').exists() else 0
            Path('next.json').write_text(str(known + 1))
            os.replace('next.json', 'cache.json')
            print(len(os.listdir('logs')), file=open(f'logs/{known}.txt', 'a'))
            with sqlite3.connect('seen.db') as base:
                base.execute(f'PRAGMA user_version = {known}')
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run(['sh', '-c', 'echo 1 > out'], cwd=folder)
                return int(Path(folder, 'out').read_text())
    """
    write("cache.json", "5")
    Path("logs").mkdir()
    write_reward("weight()", head)
    code = read_manifest(pool().manifest_path).code
    assert int(Path("cache.json").read_text()) > 20
    assert [name for name in code if name.startswith("marks")] == ["marks:reward"]


def test_a_database_whose_writes_wait_in_its_log_does_not_count():
    with closing(sqlite3.connect("seen.db")) as base:
        base.execute("PRAGMA journal_mode = WAL")
    head = "base = sqlite3.connect('seen.db')"
    write_reward("bool(base.execute('PRAGMA user_version = 7'))", head)
    pool()
    sys.modules["marks"].base.close()
    assert reason() == ("done", None)


def test_a_cache_that_is_saved_as_python_exits_does_not_count(project):
    head = """
        import atexit
        known = int(open('cache.txt').read())
        atexit.register(lambda: Path('cache.txt').write_text(str(known + 1)))
    """
    write("cache.txt", "0")
    write_reward("1", head)
    write("plan.json", (planned := plan(REWARD)).model_dump_json())
    key = planned.of("tasks")[0].key
    call(
        project, sys.executable, "-m", "rollbook.pipeline.running.execute", "plan.json", key, "log"
    )
    assert (Path("cache.txt").read_text(), reason()) == ("1", ("done", None))


def test_a_clone_agrees_and_learns_no_path_or_secret(project, tmp_path_factory, monkeypatch):
    outside = write(tmp_path_factory.mktemp("private-home") / "scale.txt", "1")
    for secret in (".env", "api_key.txt"):
        write(secret, "hunter2")
    set_number("w.json", 1)
    head = "[open(name).read() for name in ('.env', 'api_key.txt')]"
    write_reward(f"int(open({str(outside)!r}).read()) * json.load(open('w.json'))", head)
    job = pool()
    read = {name.partition(" reads ")[2] for name in read_manifest(job.manifest_path).code}
    assert read == {"", "w.json", "…/scale.txt"}
    assert not any("private-home" in file.read_text() for file in job.folder.glob("*.json"))
    clone = tmp_path_factory.mktemp("colleague") / "clone"
    private = shutil.ignore_patterns(".*", "api_key.txt", "__pycache__")
    shutil.copytree(project, clone, symlinks=True, ignore=private)
    write(outside, "2")
    assert reason() == ("stale", "the code has changed: …/scale.txt (read by marks:reward)")
    monkeypatch.chdir(clone)
    assert reason()[0] == "done"
    assert "not checked here: …/scale.txt" in reason()[1]
    set_number("w.json", 2)
    assert reason()[0] == "stale"


def test_a_job_in_a_copy_of_the_code_names_its_files_as_in_the_project(project, monkeypatch):
    set_number("w.json", 1)
    write_reward("json.loads(Path(__file__).with_name('w.json').read_text())")
    planned = plan(REWARD)
    Path(".rollbook/code/copy").mkdir(parents=True)
    variables = take_snapshot(Path(".rollbook/code/copy"), planned.of("tasks"))
    with monkeypatch.context() as queued:
        queued.setattr(sys, "path", [path for path in sys.path if path != str(project)])
        queued.setenv("ROLLBOOK_PROJECT_CODE", variables["ROLLBOOK_PROJECT_CODE"])
        execute(planned, planned.of("tasks")[0])
        assert ".rollbook/code" in sys.modules["marks"].__file__
    shutil.rmtree(".rollbook/code")
    assert reason() == ("done", None)
    set_number("w.json", 2)
    assert reason() == ("stale", "the code has changed: w.json (read by marks:reward)")


def test_options_reach_the_reward_and_make_arms(capsys):
    write("marks.py", "def reward(task, given, *, pay):\n    return bool(given.response) * pay\n")
    pools = plan(REWARD, "grading.options.pay=1,2").of("tasks")
    assert [job.identity["grading"]["options"] for job in pools] == [{"pay": 1}, {"pay": 2}]
    write_rows(Path("one.jsonl"), [{"instance_id": "q", "question": "1 + 1?", "answer": 2}])
    write_rows(Path("said.jsonl"), [{"instance_id": "q", "response": "2"}])
    grade = ["grade", "--tasks", "one.jsonl", "--predictions", "said.jsonl", "experiment=toy"]
    for pay, resolved in ((1, True), (0.5, False)):
        assert main([*grade, REWARD, f"grading.options.pay={pay}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)[0]["resolved"] is resolved
    pool("grading.options.pay=1")
    for command in (grade, ["validate", "experiment=toy"], ["run", "experiment=toy"]):
        assert main([*command, REWARD, "grading.options.wage=1"]) == 2
        assert "grading.options: cannot call marks:reward" in capsys.readouterr().err
    with pytest.raises(InputError, match="reward is not set"):
        plan("grading.options.pay=1")


EXITS = {
    "at import": "sys.exit(0)",
    "when called": "def reward(task, given): sys.exit(0)",
    "when awaited": "async def reward(task, given): sys.exit(0)",
    "in its task": "async def reward(task, given): await asyncio.gather(end())\n"
    "async def end(): sys.exit(0)",
}


@pytest.mark.parametrize("text", EXITS.values(), ids=EXITS)
def test_a_reward_that_exits_is_named(text):
    write("marks.py", f"import asyncio, sys\n{text}\n")
    with pytest.raises(
        RollbookError, match=r"marks:reward called sys\.exit\(0\) in marks"
    ) as error:
        pool()
    assert error.value.exit_code == 2


def test_the_command_gives_one_line_for_an_exit(project):
    write("marks.py", "import sys\ndef reward(task, given):\n    sys.exit('no key')\n")
    said = call(project, "rollbook", "run", "experiment=toy", REWARD, code=2).stderr
    (error,) = (line for line in said.splitlines() if line.startswith("error"))
    assert "grading.reward: marks:reward called sys.exit('no key') in marks.py, line 3" in error
    assert "Traceback" not in said


def test_a_source_that_exits_midway_is_named(capsys):
    write("marks.py", "def rows():\n    yield {'question': 'a', 'answer': 1}\n    exit()\n")
    assert main(["validate", "experiment=toy", "tasks.path=null", "tasks.source=marks:rows"]) == 2
    assert "tasks.source: marks:rows called sys.exit" in capsys.readouterr().err
