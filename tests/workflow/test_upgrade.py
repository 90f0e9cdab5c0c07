"""How `rollbook upgrade` rewrites a file. tests/workflow/test_dvc.py runs DVC on the result."""

from pathlib import Path

import pytest
from dvc.utils.serialize import load_yaml

from rollbook.cli.main import main

OLD = """\
vars:
  - {country: no, shard: 010, at: 12:30, name: "1e-5", lr: 1e-5}
stages:
  tasks: {cmd: rollbook run, outs: [results/tasks]}
  paper:
    cmd: make ${country}  # Ask Zoë first.
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_users_values_and_comments_stay():
    Path("dvc.yaml").write_text(OLD)
    assert main(["upgrade"]) == 0
    new = load_yaml("dvc.yaml")
    assert [*new["stages"]] == ["experiment", "paper"]
    assert new["vars"] == [
        {"country": "no", "shard": 10, "at": "12:30", "name": "1e-5", "lr": 1e-5}
    ]
    assert "# Ask Zoë first." in Path("dvc.yaml").read_text()


def test_a_file_that_is_not_yaml_is_left_as_it_is(capsys):
    Path("dvc.yaml").write_text(broken := OLD.replace("    cmd", "\tcmd"))
    assert main(["upgrade"]) == 2
    assert "line 6" in capsys.readouterr().err
    assert Path("dvc.yaml").read_text() == broken
