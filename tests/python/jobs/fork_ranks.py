"""`fork_ranks.py N SCRIPT [MODULE...] [-- ARGUMENT...]`: a launcher that imports PyTorch and those
modules once."""

import importlib
import os
import runpy
import socket
import sys
from pathlib import Path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def be_rank(rank, size, port, script, arguments):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)))
    sys.path.insert(0, str(Path(script).parent))
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    end = [*sys.argv, "--"].index("--")
    size, script, *modules = sys.argv[1:end]
    for module in ("torch", *modules):
        importlib.import_module(module)
    port = free_port()
    for rank in range(int(size)):
        if os.fork() == 0:
            be_rank(rank, int(size), port, script, sys.argv[end + 1 :])
            sys.exit(0)
    sys.exit(any([os.wait()[1] for _ in range(int(size))]))  # noqa: C419 (it waits for all)
