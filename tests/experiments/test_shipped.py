"""The experiments for GPU clusters: what they ask of Slurm, and a real run of each at toy size."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.harbor import write_task
from support.models import save_tiny_model, tiny_tokenizer
from support.projects import CHECKOUT, call, rows, run_here
from support.repo_tasks import diff

from rollbook.cli.main import main
from rollbook.config.compose import compose
from rollbook.environments.calls import Call
from rollbook.errors import InputError
from rollbook.harness.formats.qwen3_coder import QWEN3_CODER
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.slurm.resources import request

SOLVE = QWEN3_CODER.render(Call("bash", {"command": "echo 1 >n"}))
SUBMIT = QWEN3_CODER.render(Call("submit", {}))
SMALL = [
    "model.precision=fp32",
    "learner=torch",
    "sampler=embedded",
    "train.steps=2",
    "train.groups_per_step=1",
    "train.group_size=4",
    "harness.max_turns=3",
    "eval.samples=1",
    "eval.base=false",
    "eval.skip_first_step=true",
    "tracking.enabled=false",
]


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("combo2", {"rft": (8, 8), "train": (8, 8), "dump": (1, 8)}),
        ("swe_8nodes", {"train": (8, 8), "dump": (1, 8)}),
        ("workspace_lora", {"train": (1, 2), "dump": (1, 1)}),
        ("hpt_ablation_full", {"train": (1, 8), "dump": (1, 4)}),
        ("gpu_smoke", {"rft": (1, 2), "train": (1, 2), "dump": (1, 1)}),
    ],
)
def test_nodes_and_gpus_of_each_stage(name, stages):
    Path("openr1").mkdir()
    Path("openr1/train.parquet").touch()  # The one pool that its user must bring.
    asked = {}
    for job in make_plan([f"experiment={name}"], dry_run=True).jobs.values():
        wanted = request(job)
        gpus = re.search(r"--gpus-per-node=(\d+)", wanted["slurm_extra"])
        asked[job.stage] = (wanted["nodes"], int(gpus[1]) if gpus else 0)
    assert asked == stages | dict.fromkeys(("tasks", "grade", "archive", "analysis"), (1, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "nodes", "gpus"), [("combo2", 8, 8), ("swe_8nodes", 8, 8), ("workspace_lora", 1, 2)]
)
def test_the_profile_dry_runs_it_with_no_network(tmp_path, name, nodes, gpus):
    command = ["snakemake", "-s", CHECKOUT / "Snakefile", "--profile", CHECKOUT / "slurm", "-n"]
    done = call(tmp_path, *command, "--config", f"experiment={name}")
    train = done.stdout.split("rule train:")[1].split("\n\n")[0]
    assert f"nodes={nodes}," in train
    assert f"--gpus-per-node={gpus}" in train
    assert ("not resolved" in done.stderr) == (name != "workspace_lora")


def test_only_a_dry_run_goes_on_without_the_pools_commit(capsys):
    assert main(["run", "experiment=swe_8nodes", "--dry-run"]) == 0
    assert "8 of 8 jobs would run" in capsys.readouterr().out
    for words in (["run"], ["status"], ["run", "--dry-run", "tasks.path=absent.jsonl"]):
        assert main([*words, "experiment=swe_8nodes"]) == 2
    assert not Path("results").exists()


def test_a_path_replaces_the_experiments_pool_but_not_another_override():
    assert not compose(["experiment=combo2", "tasks.path=a.jsonl"]).config.tasks.mix
    local, newer = (
        compose(["experiment=workspace_lora", f"tasks.path={path}"]).config.tasks.harbor
        for path in ("folder", "harbor:workspace-four@2")
    )
    assert (local.repo, local.tasks) == (None, ())
    assert newer.repo
    assert len(newer.tasks) == 4
    with pytest.raises(InputError, match=r"tasks\.mix replaces"):
        compose(["experiment=combo2", "tasks.path=a.jsonl", "tasks.mix.own.path=b.jsonl"])


@pytest.fixture(scope="module")
def coin(tmp_path_factory):
    """A model that solves the task or submits, as a coin falls. Each reply is one token."""
    from transformers import AutoModelForCausalLM

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([SOLVE, SUBMIT])
    replies = tokenizer.convert_tokens_to_ids([SOLVE, SUBMIT])
    folder = tmp_path_factory.mktemp("coin")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 100_000}
    save_tiny_model(folder, initializer_range=0.02, **sizes)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        embedding[:, :2] = torch.tensor([1.0, 0.0])
        embedding[replies, :2] = torch.tensor([0.0, 1.0])
        head[replies, 0] = head[tokenizer.eos_token_id, 1] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def check_run(plan):
    (train,) = plan.of("train")
    episodes = rows(train.folder, "FROM episodes")
    for episode in episodes:
        solved = "echo 1 >n" in episode["messages"] and episode["exit_status"] == "Submitted"
        assert episode["reward"] == solved
    assert {e["reward"] for e in episodes if e["fate"] == "trained"} == {0, 1}
    steps = rows(train.folder, "SELECT grad_norm, logprob_gap FROM steps")
    assert len(steps) == 2
    assert any(step["grad_norm"] for step in steps)
    assert all(step["logprob_gap"] < 1e-3 for step in steps)
    assert (plan.of("analysis")[0].folder / "report.html").exists()
    return train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "smaller"),
    [("combo2", ["rft.tasks_per_round=1", "rft.samples=6"]), ("swe_8nodes", [])],
)
def test_it_runs_on_a_local_swe_pool(toy, coin, name, smaller):
    Path("repo").mkdir()
    Path("repo/n").write_text("0\n")
    Path("repo/test_n.py").write_text(
        "import unittest\nclass T(unittest.TestCase):\n"
        "    def test_n(self): assert int(open('n').read()) == 1\n"
    )
    row = {
        "repo_path": "repo",
        "patch": diff("n", "0\n", "1\n"),
        "test_cmd": "python3 -m unittest -v test_n",
        "log_parser": "unittest",
        "FAIL_TO_PASS": ["test_n (test_n.T.test_n)"],
        "PASS_TO_PASS": [],
    }
    pool = [row | {"instance_id": f"t{n}", "problem_statement": f"Mend n, {n}."} for n in (0, 1)]
    Path("pool.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pool))
    local = (f"model.name={coin}", "tasks.path=pool.jsonl", "sandbox=bubblewrap")
    plan = run_here(f"experiment={name}", *SMALL, *local, *smaller)
    check_run(plan)
    assert len(plan.of("rft")) == (name == "combo2")


def test_workspace_lora_runs_on_a_local_harbor_task(toy, coin, podman):
    toml = f'[environment]\ndocker_image = "{podman.slim}"\nworkdir = "/tmp"\n'
    write_task(Path("tasks/a"), {"task.toml": toml + 'network_mode = "no-network"'})
    local = (f"model.name={coin}", "tasks.path=tasks", "sandbox=podman", "sandbox.cpus=null")
    # Timing picks the groups that train, so each must be large enough to hold both rewards.
    small = [each.replace("group_size=4", "group_size=8") for each in SMALL]
    train = check_run(run_here("experiment=workspace_lora", *small, *local))
    groups = rows(train.folder, "SELECT avg(reward) AS mean FROM episodes GROUP BY draw")
    assert all(0 < group["mean"] < 1 for group in groups)
    (adapter,) = train.folder.rglob("adapter_config.json")
    assert json.loads(adapter.read_text())["r"] == 16
