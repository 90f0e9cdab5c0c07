"""Hands each `python -m` of rollbook and its tools to the fork server, and stands in for it.

Python imports this at start-up when its folder is on PYTHONPATH.
"""

import os
import sys

_MODULES = (
    *("rollbook", "snakemake", "dvc"),
    *("rollbook.pipeline.running.execute", "rollbook.pipeline.follower"),
)


def _stand_in(argv):
    import json
    import signal
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["FAULTS_SERVER"])
        socket.send_fds(server, [b"\0"], [0, 1, 2])
        request = {"argv": argv, "cwd": os.getcwd(), "env": dict(os.environ)}  # noqa: PTH109
        server.sendall(json.dumps(request).encode() + b"\n")
        if code := server.recv(1):
            os._exit(code[0])
    os.kill(os.getpid(), signal.SIGKILL)  # As the real process was.


if "FAULTS_SERVER" in os.environ and "-m" in sys.orig_argv[:3]:
    _argv = sys.orig_argv[sys.orig_argv.index("-m") + 1 :]
    if _argv[0] in _MODULES:
        _stand_in(_argv)
