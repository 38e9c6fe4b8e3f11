"""A job on hosts in network namespaces, and what the soak knows of it that Muster might forget."""

import contextlib
import os
import time
from pathlib import Path

from harness import wait_for

LAYOUT = "--cp 2 --ep 2"
WORLD, PER_HOST = 4, 2
# Only an op's deadline shows that a host has vanished. Every passing fault is far shorter.
OP_TIMEOUT = "8"


def open_files(pid):
    """The name and the inode of each."""
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files.append((os.readlink(link), link.stat().st_ino))
    return files


def children_of(pid):
    with open(f"/proc/{pid}/task/{pid}/children") as children:
        return set(map(int, children.read().split()))


class Cluster:
    """The daemon is on `head`, the user on `login`, and there is one spare."""

    def __init__(self, job, network):
        self.job, self.network = job, network
        self.agents = {}  # By host, those that should be alive.
        self.host_directories = {}  # By agent, for all that ever were.
        self.changes = []  # The clients that asked for them.
        self.ranks = []  # As they were when the job had last settled.
        self.generation = 1
        self.must_restart = False  # The job has had a fault that ends a generation.
        self.lost_hosts = set()  # These alone may have lost their ranks since it settled.
        self.cut_short = set()  # Generations in which an agent died with what it had not sent.

        network.add("head")
        network.add("login")
        job.client = network.on("login")
        job.env["MUSTER_OP_TIMEOUT"] = OP_TIMEOUT
        self.start_daemon()
        for _ in range(WORLD // PER_HOST):
            self.add_host("")
        self.add_host()
        job.ask("status --wait")
        self.ranks = job.ask("ranks")["ranks"]
        began = time.monotonic()
        assert self.start_change().finish() == 0
        self.change_seconds = time.monotonic() - began

    def start_daemon(self):
        self.daemon = self.job.start(
            f"{self.network.on('head')} musterd --world {WORLD} {LAYOUT} --listen 0.0.0.0:0",
            "--max-restarts=1000",
        )

    def add_host(self, flags="--spare"):
        host = f"n{len(self.network.addresses) - 1}"
        self.network.add(host)
        self.start_agent(host, flags)

    def start_agent(self, host, flags="--spare"):
        agent = self.job.start(f"{self.network.on(host)} muster-worker --nproc {PER_HOST} {flags}")
        self.agents[host] = agent
        wait_for(lambda: "use the CPU" in agent.output)
        [lock] = (name for name, _ in open_files(agent.pid) if name.endswith("/lock"))
        self.host_directories[agent] = Path(lock).parent

    def start_change(self):
        """Each selects a name of its own, by which it is known in the record."""
        name = f"change_{len(self.changes)}_"
        client = self.job.start(
            f"{self.job.client} muster profile on --json --ops ep_combine,{name}"
        )
        client.name = name
        self.changes.append(client)
        return client

    def give_up(self, host):
        """Returns its agent, which is no longer part of the job."""
        self.must_restart = True
        self.lost_hosts.add(host)
        return self.agents.pop(host)
