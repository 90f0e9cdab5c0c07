"""Makes a sample of each learner's state: `cd tests && python -m formats.make_learners NAME`.

Each arm has a finished run, and one that was stopped in its second step. Run it once, with the
Python of `tests/cluster/megatron/setup`, and with that folder's `shim` on PYTHONPATH.
"""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from formats.packing import pack, unpack
from support.projects import rows, run_here
from support.stops import stopped_at

from rollbook.training import loop

# Adam's epsilon is large, so that another CPU's last bits stay small in the weights.
EXPERIMENT = """\
model: {name: model, revision: null, precision: fp32}
tasks: {path: pool.jsonl, heldout_size: 3}
harness: {max_turn_tokens: 6}
rft: {enabled: false}
train:
  {steps: 2, groups_per_step: 2, group_size: 4, lr: 0.002, eps: 1.0e-4, hash_every_step: true,
   checkpoint: {interval: 1}}
tracking: {enabled: false}
"""
ARMS = {
    "lora": "train: {lr: 0.02, lora: {rank: 2}}\n",
    "fsdp": "learner: {kind: fsdp, ranks: 2}\n",
    "fsdp_lora": "learner: {kind: fsdp, ranks: 2}\ntrain: {lr: 0.02, lora: {rank: 3}}\n",
    "megatron": "learner: {kind: megatron, ranks: 2, megatron: {tensor_parallel: 2}}\n",
}


def write_inputs():
    files = {"experiment/toy": EXPERIMENT} | {f"arm/{arm}": text for arm, text in ARMS.items()}
    for name, text in files.items():
        (path := Path(f"conf/{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# @package _global_\n{text}")
    with tempfile.TemporaryDirectory() as folder:  # That model answers in form, and often wrongly.
        first = unpack("v1", Path(folder)) / "finished"
        shutil.copytree(*first.glob("results/rft/*/checkpoints/rft"), "model")
        shutil.copy(first / "pool.jsonl", ".")


def make(root, name):
    finished, unfinished = root / "finished", root / "unfinished"
    finished.mkdir()
    with chdir(finished):
        write_inputs()
    shutil.copytree(finished, unfinished)
    for arm in ARMS:
        with chdir(finished):
            (job,) = run_here(f"arm={arm}", until="train").of("train")
            assert not rows(job.folder, "FROM steps WHERE groups_rl = 0"), "a step trained nothing"
        with chdir(unfinished), stopped_at(loop, "learn", 2):
            run_here(f"arm={arm}", until="train")
    for left in (finished / ".rollbook", unfinished / ".rollbook/locks"):
        shutil.rmtree(left)
    pack(root, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        make(Path(work), *sys.argv[1:])
