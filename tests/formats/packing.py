"""A sample is a `.tar.xz` of projects, with no trace of the machine that made it.

Release 0.1.0 made those called `v1`. The next one, whose formats have the same version, made `v1b`.
"""

import re
import socket
import sys
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import zstandard
from support.projects import CHECKOUT

HERE = Path(__file__).resolve().parent


def _text_of(path):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        return repr([table.schema.metadata, table.to_pylist()])
    with zstandard.open(path) if path.suffix == ".zst" else path.open("rb") as file:
        return file.read().decode("latin-1")


def _refuse_traces(root):
    traces = (root, CHECKOUT, HERE, sys.prefix, Path.home(), socket.gethostname())
    pattern = "|".join(rf"(?<!\w){re.escape(str(trace))}(?!\w)" for trace in traces)
    for path in filter(Path.is_file, root.rglob("*")):
        # Any two bytes are found among weights, and a host's name may be that short.
        is_binary = path.suffix in (".safetensors", ".distcp")
        for found in re.findall(pattern, _text_of(path)):
            if len(found) > 4 or not is_binary:
                sys.exit(f"{path.relative_to(root)} names this machine: {found}")


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def pack(root, name):
    """Store the projects in `root` as a sample, which must not exist yet."""
    _refuse_traces(root)
    with tarfile.open(HERE / f"{name}.tar.xz", "x:xz") as tar:
        for project in sorted(root.iterdir()):
            tar.add(project, project.name, filter=_anonymous)


def unpack(name, folder):
    with tarfile.open(HERE / f"{name}.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder
