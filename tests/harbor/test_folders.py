"""Task folders load with all their settings, or are refused with the reason."""

import shutil

import pytest
from support.harbor import CHECK, TOML, load, make_task, write_task

from rollbook.config.tasks import TasksConfig
from rollbook.environments.harbor.sources import remember_sources, task_files
from rollbook.errors import InputError
from rollbook.record.pool import stream_pool, write_pool
from rollbook.tasks.identity import pool_identity
from rollbook.tasks.pool import load_pool

# The public samples are excerpts: none has its tests.
INCOMPLETE = {
    "inspect-simple-task": (
        "no instruction.md, and no tests/test.sh",
        {"image": "python:3.11-slim", "network": False, "memory_mb": None, "verifier_timeout": 60},
    ),
    "simple-task": (
        "no tests/test.sh, and no environment/Dockerfile or environment.docker_image",
        {"image": None, "cpus": 1, "memory_mb": 2048, "disk_mb": 10240, "build_timeout": 600},
    ),
    "verifiers-hello-world": (
        "no instruction.md, and no tests/test.sh",
        {"image": "python:3.11-slim", "network": True, "verifier_timeout": 120},
    ),
}


def test_each_public_sample_is_refused_for_what_it_lacks_or_asks(reference_data):
    expected = {name: lack for name, (lack, _) in INCOMPLETE.items()} | {
        "mcp-tools": r"not supported: MCP servers \(environment.mcp_servers\)\.",
        "multi-step": "no steps/scaffold/instruction.md",
    }
    for folder in sorted((reference_data / "harbor").iterdir()):
        with pytest.raises(InputError, match=f"task {folder.name}: .*{expected.pop(folder.name)}"):
            load(folder)
    assert not expected


@pytest.mark.parametrize("name", INCOMPLETE)
def test_a_public_sample_loads_once_it_is_complete(reference_data, tmp_path, name):
    own = {path.name: path.read_bytes() for path in (reference_data / "harbor" / name).iterdir()}
    spec = make_task(tmp_path / name, own | {"environment/Dockerfile": "FROM scratch"}).spec
    expected = INCOMPLETE[name][1] | {"agent_timeout": 120}
    assert spec.model_dump(include=set(expected)) == expected


def test_older_names_of_settings_are_read_and_time_outs_can_be_ignored(tmp_path):
    toml = TOML + 'memory = "1.5G"\nstorage = "512M"\nallow_internet = false\nbuild_timeout_sec = 7'
    toml += "\n[agent]\ntimeout_sec = 8\n[verifier]\ntimeout_sec = 9\n[metadata]\non = 2025-01-02"
    task = make_task(tmp_path / "a", {"task.toml": toml})
    spec = task.spec
    assert (spec.memory_mb, spec.disk_mb, spec.network) == (1536, 512, False)
    assert (spec.build_timeout, spec.agent_timeout, spec.verifier_timeout) == (7, 8, 9)
    assert task.metadata == {"harbor": {"on": "2025-01-02"}}
    spec = load(tmp_path / "a", ignore_timeouts=True)[0].spec
    assert (spec.build_timeout, spec.agent_timeout, spec.verifier_timeout) == (None, None, 3600)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_as_windows_saves_it_and_loses_its_canary(tmp_path, encoding):
    text = "<!-- harbor-canary GUID 1 -->\n# CANARY string\n\n# Größe\nFeed the canary.\n"
    files = {"instruction.md": text, "task.toml": TOML}
    saved = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in files.items()}
    assert make_task(tmp_path / "a", saved).statement == "# Größe\nFeed the canary."


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("task.toml", "[environment", "task.toml is not TOML"),
        ("task.toml", TOML + "gpus = 1", r"GPUs \(environment.gpus\)"),
        ("task.toml", TOML + "memroy_mb = 1", r"unknown setting \(environment.memroy_mb\)"),
        ("task.toml", TOML + 'network_mode = "allowlist"', "network mode allowlist"),
        ("task.toml", TOML + 'os = "windows"', r"windows \(environment.os\)"),
        ("task.toml", TOML + '[environment.healthcheck]\ncommand = "true"', "health check"),
        ("task.toml", TOML + '[agent]\nnetwork_mode = "no-network"', "agent.network_mode"),
        ("task.toml", TOML + '[agent]\nuser = "a"\n[verifier]\nuser = 0', "user that changes"),
        ("task.toml", TOML + "[verifier.environment]", "verifier's own"),
        ("task.toml", TOML + '[verifier]\nenvironment_mode = "separate"', "verifier's own"),
        ("task.toml", TOML + "[verifier]\ntimeout_sec = nan", "verifier.timeout_sec = nan"),
        ("task.toml", TOML + "[agent]\ntimeout_sec = true", "agent.timeout_sec = True"),
        ("task.toml", TOML + 'memory = "lots"', "environment.memory = 'lots'"),
        ("task.toml", TOML + 'memory = "1G"\nmemory_mb = 512', "disagree"),
        ("task.toml", TOML + 'workdir = "app"', "environment.workdir"),
        ("task.toml", TOML + 'env = {"a;b" = "1"}', "cannot be a shell's variable"),
        ("task.toml", TOML + 'env = {A = "${B:-${HOME}}"}', "HOME, which is not in .*pass_env"),
        ("environment/docker-compose.yml", "services: {}", "must be called docker-compose.yaml"),
        ("instruction.md", " \n", "instruction.md is empty"),
        ("instruction.md", b"caf\xe9", "instruction.md, line 1: byte 0xe9"),
        ("tests/test.sh", CHECK.replace("\n", "\r\n"), "tests/test.sh needs Unix line ends"),
        ("tests/a.bin", "version https://git-lfs.github.com/spec/v1\n", "a.bin is a Git LFS"),
    ],
)
def test_a_fault_is_named(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"task a: .*{cause}"):
        make_task(tmp_path / "a", {name: content})


def test_a_link_stands_for_a_file_of_the_task_and_for_no_other(tmp_path):
    folder = write_task(tmp_path / "a", {"environment/data": "rows"})
    (folder / "tests" / "data").symlink_to("../environment/data")
    assert task_files(load(folder)[0].spec, "tests")["data"] == b"rows"
    (tmp_path / "private").write_text("key")
    (folder / "environment" / "more").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match="environment/more is a link"):
        load(folder)


def test_a_folder_of_tasks_is_a_pool_that_accounts_for_each(tmp_path):
    for name in ("a", "b", "more/a2", "more/unwanted"):
        write_task(tmp_path / "pool" / name)
    write_task(tmp_path / "pool" / "lost", {"task.toml": None})
    shutil.copytree(tmp_path / "pool" / "a", tmp_path / "pool" / "copy")
    # Other tests for the same work: training on it would give the held-out task away.
    write_task(tmp_path / "exam" / "b", {"tests/test.sh": CHECK + "true\n"})
    write_task(tmp_path / "exam" / "c")
    pool = load_pool(
        TasksConfig(
            path="pool",
            heldout="suites",
            suites={"exam": "exam"},
            harbor={"exclude": ["unwanted"], "tasks": ["exam:b"]},
            on_invalid="skip",
        )
    )
    assert sorted(task.task_id for task in pool.tasks) == ["a", "exam:b", "more/a2"]
    assert {aside.task_id: aside.reason for aside in pool.set_aside} == {
        "lost": "it has no task.toml",
        "copy": "duplicate of a",
        "b": "overlaps with held-out task exam:b",
    }
    write_pool(tmp_path / "stored", pool.tasks)
    assert list(stream_pool(tmp_path / "stored")) == pool.tasks
    with pytest.raises(InputError, match="pool has no task 'A'; it has"):
        load("pool", exclude=["A"])
    with pytest.raises(InputError, match="'exam:b' is of no Harbor source"):
        pool_identity(TasksConfig(path="pool", harbor={"tasks": ["exam:b"]}))
    assert load("exam/b/task.toml") == load("exam/b")


def test_the_key_follows_the_content_of_the_chosen_tasks_and_not_their_place(tmp_path):
    def key(path="pool"):
        return str(pool_identity(TasksConfig(path=path, harbor={"tasks": ["a"]})))

    folder = write_task(tmp_path / "pool" / "a")
    seen = [key()]
    write_task(tmp_path / "pool" / "b")
    write_task(folder, {"README.md": "Notes", "tests/__pycache__/x.pyc": "0"})
    shutil.copytree("pool", "moved")
    assert key() == key("moved") == seen[0]
    for name in ("task.toml", "instruction.md", "environment/x", "tests/x", "solution/solve.sh"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("changed")
        assert key() not in seen
        seen.append(key())


def test_a_job_finds_the_files_that_were_read_or_stops(tmp_path, new_process):
    spec = make_task(tmp_path / "pool" / "a").spec
    (tmp_path / "pool").rename("moved")
    new_process()
    remember_sources(TasksConfig(path="moved"))
    assert task_files(spec, "tests") == {"test.sh": CHECK.encode()}
    (tmp_path / "moved/a/solution/solve.sh").write_text("other")
    with pytest.raises(InputError, match="solution/ has changed"):
        task_files(spec, "solution")
