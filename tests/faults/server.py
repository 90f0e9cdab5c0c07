"""Starts each process of a run as a fork of one that has done the imports, which take seconds.

It computes nothing itself, so a fork is as fresh as a new process. It reaps no child until its
end, so a process id that a kill is aimed at can never have passed to a stranger.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

from faults import moments
from rollbook.pipeline.job import ALL_STAGES

_PRELOADED = (
    "rollbook.cli.run",
    "rollbook.pipeline.preflight",
    *(f"rollbook.stages.{stage}" for stage in ALL_STAGES),
    "snakemake.cli",
    "snakemake.api",
    "snakemake.workflow",
    "docutils.core",
    "requests",
    "pyarrow.pandas_compat",
    "snakemake.executors.local",
    "rollbook.stages.workflow",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def _preload(names):
    for name in names:
        importlib.import_module(name)
    gc.freeze()  # Or each fork's first collection would copy every page.


def _run(request, descriptors):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    tempfile.tempdir = None
    moments.watch(sys.argv)
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def _child(connection, *request):
    code = 1
    try:
        code = _run(*request)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(bytes([code]))
        finally:
            os._exit(code)


def serve(address):
    """Until its input closes."""
    _preload(_PRELOADED)
    children = []
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as connection:
                _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
                request = json.loads(connection.makefile("rb").readline())
                _preload(request["env"]["FAULTS_IMPORTS"].split())
                if not (child := os.fork()):
                    listener.close()
                    _child(connection, request, descriptors)
                for descriptor in descriptors:
                    os.close(descriptor)
                children.append(child)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    Path(address).unlink()


if __name__ == "__main__":
    serve(sys.argv[1])
