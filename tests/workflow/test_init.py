import errno
import shutil

import pytest

from rollbook.config.bundle import bundled
from rollbook.errors import InputError
from rollbook.pipeline.project.create import create_project


def test_an_init_that_was_cut_short_is_ended_by_the_next(tmp_path, monkeypatch):
    def half_a_copy(_, target):
        target.mkdir()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copytree", half_a_copy)
        with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}/conf'"):
            create_project(tmp_path)
    (tmp_path / "params.yaml").write_text("experiment: mine\n")

    create_project(tmp_path)
    assert (tmp_path / "params.yaml").read_text() == "experiment: mine\n"
    assert (tmp_path / "conf/config.yaml").read_text() == bundled("conf/config.yaml").read_text()
    assert (tmp_path / "slurm").is_dir()
    assert (tmp_path / ".gitignore").read_text().count("/results/") == 1
    assert not [*tmp_path.glob(".unfinished-*")]
    with pytest.raises(InputError, match="Snakefile: exists already"):
        create_project(tmp_path)
