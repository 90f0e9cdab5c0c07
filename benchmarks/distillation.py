"""Distils SmolLM2-360M-Instruct into the 135M model, and measures that on held-out prompts.

    python benchmarks/distillation.py [--folder DIR] [OVERRIDE ...]

The divergence is KL(student || teacher) over the whole vocabulary, from plain transformers, as a
mean over the tokens of a reply and then over prompts. Intervals are Student's t over prompts.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from rollbook import Record
from rollbook.model.identity import model_folder
from rollbook.pipeline.job import checkpoint_folder
from rollbook.pipeline.plan import make_plan
from rollbook.training.teacher.identity import teacher_folder

SETTINGS = [
    *("experiment=blank", "tasks.path=pool.jsonl", "tasks.heldout_size=64", "rft.enabled=false"),
    "algorithm.distillation.teacher=HuggingFaceTB/SmolLM2-360M-Instruct",
    "algorithm.distillation.revision=a10cc1512eabd3dde888204e902eca88bddb4951",
    *("algorithm.distillation.alone=true", "harness.max_turn_tokens=24", "model.precision=fp32"),
    *("train.steps=32", "train.groups_per_step=12", "train.group_size=2", "train.lr=1e-5"),
    *("train.checkpoint.at_end=false", "eval.samples=1", "tracking.enabled=false"),
]
NAMES = ("Ann", "Bo", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana")
THINGS = ("apples", "pens", "coins", "books", "shells", "stamps", "cups", "seeds")
STORIES = {
    "{name} has {a} {things} and gets {b} more. How many now?": lambda a, b: a + b,
    "{name} has {a} {things} and loses {b}. How many are left?": lambda a, b: a - b,
    "{name} has {b} bags of {a} {things}. How many in all?": lambda a, b: a * b,
}


def write_pool(path: Path, count: int = 160) -> None:
    rng, rows = random.Random(0), []
    for _ in range(count):
        story, answer = rng.choice([*STORIES.items()])
        a, b = rng.randint(10, 30), rng.randint(2, 9)
        question = story.format(name=rng.choice(NAMES), things=rng.choice(THINGS), a=a, b=b)
        rows.append(json.dumps({"question": question, "answer": answer(a, b)}))
    path.write_text("\n".join(rows))


@torch.inference_mode()
def logprobs(folder: Path, replies: list[dict]) -> list[torch.Tensor]:
    """Return each reply's distributions over the vocabulary, one for each of its tokens."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [
        model(torch.tensor([reply["token_ids"][:-1]]), logits_to_keep=sum(reply["loss_mask"]))
        .logits[0]
        .log_softmax(-1)
        for reply in replies
    ]


def divergences(student: list[torch.Tensor], teacher: list[torch.Tensor]) -> np.ndarray:
    pairs = zip(student, teacher, strict=True)
    return np.array([(p.exp() * (p - q)).sum(-1).mean().item() for p, q in pairs])


def interval(values: np.ndarray) -> str:
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{values.mean():.3f} [{low:.3f}, {high:.3f}]"


def measure(overrides: list[str]) -> None:
    write_pool(Path("pool.jsonl"))
    run = [sys.executable, "-m", "rollbook", "run", *overrides, "--until", "dump", "--cores", "1"]
    subprocess.run(run, check=True)
    plan = make_plan(overrides)
    (job,), last = plan.of("train"), f"step-{plan.config.train.steps}"
    with Record(*(dump.folder for dump in plan.of("dump"))) as record:
        query = (
            "FROM segments JOIN episodes USING (episode_id) WHERE checkpoint = ? ORDER BY task_id"
        )
        first, later = (record.arrow(query, name).to_pylist() for name in ("base", last))
    folder = teacher_folder(plan.config.algorithm.distillation, job.identity["teacher"])
    teacher = logprobs(folder, first + later)
    before = divergences(logprobs(model_folder(plan.config.model), first), teacher[: len(first)])
    after = divergences(logprobs(checkpoint_folder(job.folder, last), first + later), teacher)
    print(f"{len(first)} held-out prompts; nats a token, with 95% intervals")
    print(f"before: {interval(before)}")
    for text, values in (("its own", after[len(first) :]), ("the first", after[: len(first)])):
        print(f"after, on {text} replies: {interval(values)}; change {interval(values - before)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the run here, and go on from it")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(args.folder or scratch):
        measure([*SETTINGS, *args.overrides])
