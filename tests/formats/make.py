"""Makes a sample of what this release stores: `cd tests && python -m formats.make NAME`.

`NAME.tar.xz` holds a finished project and one that was stopped in training. `NAME.json` holds what
the commands said of the first. Run it with the release that brings a format, and only once.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from formats.answers import COMMANDS, ENDPOINT, answer, ask
from formats.packing import HERE, pack, unpack
from support.endpoint import behind, calls, says, serve
from support.harbor import TOML, write_task
from support.maths import write_rows
from support.models import save_tiny_model, tiny_tokenizer
from support.projects import run_here
from support.stops import stopped_at

from rollbook.model import precision
from rollbook.pipeline.project.versioning import write_snapshot
from rollbook.record.writer import RecordWriter
from rollbook.training import loop

# Adam's epsilon is large, so that another CPU's last bits stay small in the weights.
FILES = {
    "conf/experiment/toy.yaml": """\
# @package _global_
arms: [main, fast]
model: {name: model, revision: null, precision: auto}
tasks:
  path: null
  heldout_size: 4
  mix:
    sums: {path: pool.jsonl, weight: 1}
    games: {path: games.jsonl, weight: 1, environment: "riddles:Guess", harness: {max_turns: 2}}
harness: {max_turn_tokens: 6}
grading: {weights: {miss: -0.25}}
rft: {data: chats.jsonl, epochs: 8, batch_size: 4, lr: 0.02, rounds: 0}
algorithm: {advantage: gdpo, curriculum: {enabled: true}, distillation: {teacher: model, coef: 0.1}}
train:
  {steps: 2, groups_per_step: 2, group_size: 4, lr: 0.002, eps: 1.0e-4, hash_every_step: true,
   checkpoint: {interval: 1}}
eval: {samples: 2, base: false}
selection: {target_groups: 4, holdout_groups: 2, archive_shards_per_run: 1}
tracking: {enabled: false}
""",
    "conf/arm/fast.yaml": "# @package _global_\ntrain: {lr: 0.01}\n",
    "retort.txt": "No.",
    "riddles.py": '''\
from pathlib import Path

from rollbook import Step


class Guess:
    def __init__(self, task, seed):
        self.secret = str(task.metadata["secret"])

    def reset(self):
        return "Guess."

    def step(self, reply):
        if reply.endswith(self.secret):
            return Step(reward={"win": 1}, done=True)
        return Step(Path("retort.txt").read_text(), reward={"miss": 1})


class Boxes(Guess):
    tools = ["peek"]

    def peek(self):
        """Look into the box."""
        return self.secret
''',
}
HARBOR = {
    "task.toml": f'{TOML}skills_dir = "/skills"\n[[steps]]\nname = "a"\nmin_reward = 0.5\n',
    "instruction.md": None,
    "steps/a/instruction.md": "Write n.",
    "environment/docker-compose.yaml": "services: {cache: {image: 'localhost/cache:1'}}\n",
}
HARBOR_POOL = ("tasks={path:harbor,heldout:training,validation:none}", "model.name=model")


def write_inputs():
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    tokenizer = tiny_tokenizer(merges=[("#", "#"), ("##", "##")])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    save_tiny_model("model", "qwen3_moe", vocab_size=len(tokenizer), **sizes, **heads, **experts)
    tokenizer.save_pretrained("model")
    # The model is too small to learn these, so rewards vary within a group.
    pool = [{"question": f"{n} mod 3?", "answer": n % 3} for n in range(100, 106)]
    write_rows(Path("pool.jsonl"), pool)
    write_rows(Path("games.jsonl"), [{"instance_id": n, "secret": n % 3} for n in range(6)])
    said = [[("user", f"{n} mod 3?"), ("assistant", f"#### {n % 3}")] for n in range(200, 212)]
    said += [
        [
            ("user", "Guess."),
            ("assistant", f"#### {a}"),
            ("user", "No."),
            ("assistant", f"#### {b}"),
        ]
        for a in range(3)
        for b in range(3)
    ]
    chats = [{"messages": [{"role": r, "content": text} for r, text in chat]} for chat in said]
    write_rows(Path("chats.jsonl"), chats)


def write_import():
    dump = [
        {"input": "2 × 3?", "output": f"It is {n}.", "gts": "6", "score": int(n == 6), "step": 1}
        for n in (5, 6, 7)
    ]
    write_rows(Path("dump/1.jsonl"), dump)
    ask("import", "dump", "--out", "imported")


def write_upgraded(target):
    """A run that an older release began has a manifest that says which steps had which code."""
    with tempfile.TemporaryDirectory() as work, chdir(unpack("v1", Path(work)) / "unfinished"):
        (job,) = run_here("on_code_change=keep", "arms=[main]", until="train").of("train")
        shutil.copytree(job.folder, target)


def write_evaluated(project):
    """Store an endpoint's evaluation, and the replies that one keeps until it is on record."""

    def play(request):
        last = request["messages"][-1]
        return says(last["content"]) if last["role"] == "tool" else calls(("peek", {}))

    with serve(play) as server, tempfile.TemporaryDirectory() as work, chdir(work):
        for name in ("games.jsonl", "riddles.py", "retort.txt"):
            shutil.copy(project / name, name)
        settings = (*ENDPOINT, *behind(server))
        with stopped_at(RecordWriter, "write_part", 1):
            run_here(*settings, until="dump", experiment="blank")
        shutil.copytree(*Path(".rollbook/state").glob("*/replies"), project / "replies")
        (job,) = run_here(*settings, until="archive", experiment="blank").of("archive")
        shutil.copytree(job.folder, project / "evaluated")


def make(root, name):
    finished, unfinished = root / "finished", root / "unfinished"
    finished.mkdir()
    with chdir(finished):
        write_inputs()
        run_here(until="rft")
        shutil.copytree(finished, unfinished)
        plan = run_here()
        write_task(Path("harbor/task"), HARBOR)
        with patch("rollbook.stages.tasks.prepare_sandboxes"):  # Its images are made up.
            run_here(*HARBOR_POOL, until="tasks", experiment="blank")
        write_import()
        write_upgraded(finished / "upgraded")
        write_evaluated(finished)
        shutil.rmtree(".rollbook")
        write_snapshot(job.folder for job in plan.jobs.values())
        answers = {command: answer(command, finished) for command in COMMANDS}
    with chdir(unfinished), stopped_at(loop, "learn", 2):
        run_here("arms=[main]", until="train")
    for left in (root / "out", unfinished / ".rollbook/locks", *root.glob("*/__pycache__")):
        shutil.rmtree(left)
    pack(root, name)
    (HERE / f"{name}.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    # `auto` is stored as a choice. It must come to fp32, whose rounding the tests can bound.
    with (
        tempfile.TemporaryDirectory() as work,
        patch.object(precision, "has_bf16", lambda _: False),
    ):
        make(Path(work), *sys.argv[1:])
