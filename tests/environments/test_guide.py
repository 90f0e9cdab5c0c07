"""The pages on environments, followed as a reader would."""

import json
import re
from dataclasses import replace

from support.episodes import observations, play
from support.guides import follow, read_blocks
from support.own_code import game_task
from support.projects import environment, rows


def test_the_guide_trains_its_game_from_one_short_file(tmp_path, toy_rft):
    """It departs from the guide in taking two steps, with a tiny model that replies "#### N"."""
    blocks = read_blocks("docs/guides/environment.md")
    (file,) = (block for block in blocks if block.file)
    assert len(file.text.splitlines()) < 40
    (model,) = toy_rft.glob("rft/*/checkpoints/*")
    small = f"experiment=blank model.name={model} train.steps=2 tracking.enabled=false"
    small += " algorithm.dynamic_sampling.max_draws_factor=16 train.group_size=4 eval.samples=1"
    blocks = [replace(b, text=b.text.replace("experiment=blank", small)) for b in blocks]
    _, (ran, queried) = follow(blocks, tmp_path, environment())

    assert (tmp_path / ran[-1].removeprefix("Report: ")).exists()
    assert [line.split()[1] for line in queried[1:]] == ["1", "2"]
    episodes = rows(tmp_path / "results", "FROM episodes")
    for episode in episodes:
        secret = episode["task_id"].partition("-")[2]
        replies = [m for m in json.loads(episode["messages"]) if m["role"] == "assistant"]
        guessed = re.search(rf"(?<!\d)0*{secret}\D*$", replies[-1]["content"])
        assert episode["resolved"] is bool(guessed and not episode["truncated"])
    assert {episode["resolved"] for episode in episodes} == {True, False}
    assert rows(tmp_path / "results", "SELECT max(grad_norm) AS norm FROM steps")[0]["norm"] > 0


def test_the_references_examples_play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(block.text for block in read_blocks("docs/concepts/environments.md"))
    call = '<tool_call>\n{"name": "peek", "arguments": {"number": "5"}}\n</tool_call>'
    boxes = play([call, "4", "3"], game_task(source, "Boxes", secret=3), tool_format="hermes")
    assert (observations(boxes), boxes.exit_status) == (["True", "No. Try again."], "Submitted")
    script = play(["echo hi"], game_task(source, "Script", output="hi"))
    assert script.messages[-1]["reward"] == 1
