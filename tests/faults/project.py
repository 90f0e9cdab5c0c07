"""The project that is broken: an agent in a sandbox, and a game with a teacher, on tiny models."""

import json

DIGITS = '''\
import sys

from rollbook.record.task import RepoSpec, Task, ToolCall


def tasks(count):
    """The model cannot see which digit is wanted, so its groups are flat or mixed by chance."""
    for n in range(count):
        write = ToolCall(name="bash", arguments={"command": f"echo {n % 2} >a"})
        spec = RepoSpec(
            files={"a": f"task {n}\\n"},
            test_files={},
            fail_to_pass=("a",),
            pass_to_pass=(),
            test_cmd="true",
            log_parser="unittest",
            actions=(write, ToolCall(name="submit")),
        )
        split = "heldout" if n >= count - 2 else "train"
        yield Task(task_id=f"t{n}", source="digits", statement="Guess.", spec=spec, split=split)


def reward(task, submission):
    sys.audit("faults.moment", f"plug-in grades {task.task_id}")
    return f"\\n+{int(task.task_id[1:]) % 2}\\n" in (submission.patch or "")
'''

GAME = '''\
import random
import sys

from rollbook import Step


class Guess:
    """It draws from the global generator, as a hurried user's game would."""

    def __init__(self, task, seed):
        self.name, self.secret = f"{task.task_id} {seed}", random.choice("12")

    def reset(self):
        return "Guess."

    def step(self, reply):
        sys.audit("faults.moment", f"plug-in answers {self.name}")
        if reply == self.secret:
            return Step(reward={"win": 1.0}, done=True)
        return Step("No.", reward={"luck": random.random() / 8})


def reward(task, submission):
    sys.audit("faults.moment", f"plug-in grades {task.task_id}")
    return task.metadata["answer"] in submission.response


def is_long(episode):
    sys.audit("faults.moment", f"plug-in scans {episode['episode_id']}")
    return episode["n_steps"] > 1
'''

# Each `teach_` experiment makes the base model of another: one that guesses either digit.
EXPERIMENTS = {
    "teach_agent": """\
model: {name: random, revision: null, precision: fp32}
tasks: {source: "digits:tasks", options: {count: 4}, validation: none}
grading: {reward: "digits:reward"}
harness: {max_turns: 3, max_turn_tokens: 28, max_format_errors: 2}
rft: {demonstrations: 2, rounds: 0, epochs: 150, batch_size: 2, lr: 0.01}
tracking: {enabled: false}
""",
    "agent": """\
defaults: [teach_agent, _self_]
model: {name: agent}
arms: [main, fork]
tasks: {options: {count: 7}}
schedule: {max_off_policy_steps: 1, max_in_flight: 4}
algorithm:
  dynamic_sampling: {max_draws_factor: 3}
rft: {demonstrations: 2, rounds: 1, tasks_per_round: 2, samples: 2, epochs: 2, lr: 0.0001}
train:
  steps: 4
  groups_per_step: 2
  group_size: 2
  lr: 0.0001
  # The timer is always due, so that there are many checkpoints to be killed in.
  checkpoint: {minutes: 0.000001, keep: 1}
eval: {samples: 1, base: false, skip_first_step: true, interval: 2}
""",
    "teach_game": """\
model: {name: random, revision: null, precision: fp32}
tasks: {path: games.jsonl, environment: "game:Guess", heldout_size: 4}
harness: {max_turns: 2, max_turn_tokens: 4}
rft: {data: chats.jsonl, rounds: 0, epochs: 40, batch_size: 4, lr: 0.01}
tracking: {enabled: false}
""",
    "game": """\
defaults: [teach_game, _self_]
model: {name: game}
schedule: {max_in_flight: 4}
algorithm:
  distillation: {teacher: random, coef: 0.01}
rft: {rounds: 1, tasks_per_round: 2, samples: 2, epochs: 1, lr: 0.0001}
train:
  steps: 4
  groups_per_step: 2
  group_size: 2
  lr: 0.0001
  checkpoint: {minutes: 0.000001, keep: 1}
eval: {samples: 2, base: false, skip_first_step: true, interval: 2}
selection: {target_groups: 4, archive_shards_per_run: 2}
""",
}

FORK = "train: {steps: 3, lr: 0.00005, fork: {arm: main, step: 2}}\n"


def _chat(*replies):
    texts = [text for pair in zip(("Guess.", "No."), replies, strict=True) for text in pair]
    roles = ("user", "assistant") * 2
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}


ROWS = {
    "games": [{"instance_id": f"g{n}", "level": n} for n in range(10)],
    "chats": [_chat(first, second) for first in "12" for second in "12"],
    "sums": [
        {"instance_id": f"s{n}", "question": f"What is {n} + 1?", "answer": str(n + 1)}
        for n in range(8)
    ],
    "answers": [{"instance_id": f"s{n}", "response": str(n + n % 2)} for n in range(8)],
}


def write_project(folder):
    settings = {f"experiment/{name}": text for name, text in EXPERIMENTS.items()}
    files = {"digits.py": DIGITS, "game.py": GAME}
    for name, text in (settings | {"arm/fork": FORK}).items():
        files[f"conf/{name}.yaml"] = f"# @package _global_\n{text}"
    for name, rows in ROWS.items():
        files[f"{name}.jsonl"] = "".join(f"{json.dumps(row)}\n" for row in rows)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
