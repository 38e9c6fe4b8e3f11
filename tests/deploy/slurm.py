"""A real Slurm, from Debian's unpacked packages, with each of its hosts in a network namespace."""

import contextlib
import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path

from harness import BUILD, ROOT, wait_for

PACKAGES = ROOT / "build" / "tools" / "slurm"
LIBRARIES = PACKAGES / "usr" / "lib" / (sysconfig.get_config_var("MULTIARCH") or "")
# Slurm's name for each node, and its host name, which differs.
NODES = {"n1": "alder", "n2": "birch", "n3": "cedar"}
GPUS_PER_NODE = 8

SETTINGS = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={state}/munge.socket
PluginDir={libraries}/slurm-wlm
StateSaveLocation={state}/controller
SlurmctldPidFile={state}/controller.pid
SlurmdSpoolDir={state}/%n
SlurmdPidFile={state}/%n.pid
MailProg=/bin/true
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
ProctrackType=proctrack/{tracking}
TopologyPlugin=topology/{topology}
# The nodes claim more than this machine has.
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
KillWait={kill_wait}
PartitionName=all Nodes=ALL Default=YES
"""

TOPOLOGY = """\
SwitchName=leaf1 Nodes=n1,n3
SwitchName=leaf2 Nodes=n2
SwitchName=spine Switches=leaf[1-2]
"""

# Only the node itself sees these mounts. It gets a /tmp of its own, where agents have their
# sockets, and a /usr/sbin with slurmstepd, which slurmd looks for nowhere else.
START_NODE = """
node=$1 state=$2
shift 2
cd /tmp
mount -t tmpfs tmpfs /tmp
for folder; do
  case $folder in /tmp/*)
    mkdir -p "$folder"
    mount --no-canonicalize --rbind "${folder#/tmp/}" "$folder"
  esac
done
mount -t overlay -o "lowerdir=$state/sbin:/usr/sbin" overlay /usr/sbin
cd /
exec /usr/sbin/slurmd -D -N "$node"
"""


def why_unavailable():
    """Empty if Slurm is there."""
    if (PACKAGES / "usr" / "sbin" / "slurmd-wlm").exists():
        return ""
    return f"{PACKAGES} has no Slurm; `scripts/setup.sh deploy` unpacks Debian's there"


class Cluster:
    """A controller, the NODES, and a login host, from which `job` then asks its questions.

    `tracking` decides who gets Slurm's signals: with "linuxproc" every process of a step, and with
    "pgid" only each task's process group.
    """

    def __init__(self, job, network, tracking="linuxproc", topology="tree", kill_wait=60):
        self.job = job
        self.network = network
        self.state = job.directory / "slurm"
        self.settings = SETTINGS.format(
            state=self.state,
            libraries=LIBRARIES,
            tracking=tracking,
            topology=topology,
            kill_wait=kill_wait,
        )
        self.daemons = []

    def start(self):
        for host in ("head", "login", *NODES.values()):
            self.network.add(host)
        self.network.publish_names()
        self._configure()
        self.job.client = self.network.on("login")
        self.job.env |= {
            "PATH": f"{PACKAGES}/usr/bin:{self.job.env['PATH']}",
            "LD_LIBRARY_PATH": f"{LIBRARIES}:{LIBRARIES}/slurm-wlm",
            "SLURM_CONF": str(self.state / "slurm.conf"),
        }
        files = ("key-file", "socket", "pid-file", "seed-file")
        flags = (f"--{name}={self.state}/munge.{name.removesuffix('-file')}" for name in files)
        self._start("head", PACKAGES / "usr/sbin/munged", "--foreground", "--force", *flags)
        wait_for((self.state / "munge.socket").exists)
        self._start("head", self.state / "sbin/slurmctld", "-D")
        # Beside Slurm's state, the nodes share the programs and the test's folder.
        shared = (self.job.directory, ROOT, BUILD, Path(sys.prefix))
        for node, host in NODES.items():
            self._start(host, "sh", "-ec", START_NODE, "sh", node, self.state, *shared)
        wait_for(self._is_idle)

    def close(self):
        def are_gone():
            pids = self.network.pids()
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_for(are_gone)
        for output in self.job.directory.glob("slurm-*.out"):
            print(output.name, output.read_text(), sep="\n")

    def run(self, line, *extra, **options):
        """What a command prints on the login host."""
        return self.job.run(f"{self.job.client} {line}", *extra, **options).stdout

    def submit(self, line, *extra, **options):
        """Returns the id of the job that sbatch makes of these arguments."""
        return self.run(f"sbatch --parsable {line}", *extra, **options).strip()

    def describe(self, job_id):
        words = self.run(f"scontrol --oneliner show job {job_id}").split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_for_end(self, job_id):
        """Returns the job's state and exit code, as in ("FAILED", "1:0")."""

        def ending():
            job = self.describe(job_id)
            is_active = job["JobState"] in ("PENDING", "RUNNING", "COMPLETING")
            return None if is_active else (job["JobState"], job["ExitCode"])

        return wait_for(ending)

    def requeue(self, job_id):
        self.run(f"scontrol requeue {job_id}")
        wait_for(lambda: self.describe(job_id)["JobState"] == "PENDING")

    def release(self, job_id):
        """Slurm would keep a requeued job waiting for two minutes."""
        self.run(f"scontrol update JobId={job_id} StartTime=now+2")

    def output(self, job_id):
        file = self.job.directory / f"slurm-{job_id}.out"
        return file.read_text() if file.exists() else ""

    def strays(self):
        """The names of the processes on the nodes, other than Slurm's own."""
        names = set()
        for pid in self.network.pids(*NODES.values()):
            with contextlib.suppress(OSError):
                names.add(Path(f"/proc/{pid}/comm").read_text().strip())
        return names - {"slurmd", "slurmstepd"}

    def _configure(self):
        (self.state / "sbin").mkdir(parents=True)
        # Under Debian's names for them, they do not know that they are daemons.
        for daemon in ("slurmctld", "slurmd", "slurmstepd"):
            shutil.copy(PACKAGES / f"usr/sbin/{daemon}-wlm", self.state / "sbin" / daemon)
        (self.state / "munge.key").touch(mode=0o600)
        (self.state / "munge.key").write_bytes(os.urandom(128))
        for node in NODES:
            (self.state / node).mkdir()
        nodes = "".join(
            f"NodeName={node} NodeHostname={host} CPUs=32 Gres=gpu:{GPUS_PER_NODE}\n"
            for node, host in NODES.items()
        )
        (self.state / "slurm.conf").write_text(self.settings + nodes)
        (self.state / "topology.conf").write_text(TOPOLOGY)
        # No cgroup is used, but slurmd would look for their version and find none.
        (self.state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # Slurm asks no more of a GPU than that its file exists.
        for index in range(GPUS_PER_NODE):
            (self.state / f"gpu{index}").symlink_to("/dev/null")
        gpus = f"Name=gpu File={self.state}/gpu[0-{GPUS_PER_NODE - 1}]\n"
        (self.state / "gres.conf").write_text(gpus)

    def _start(self, host, *command):
        self.daemons.append(self.job.start(self.network.on(host), *command))

    def _is_idle(self):
        for daemon in self.daemons:
            assert daemon.poll() is None, daemon.output
        return self.run("sinfo --noheader --Node --format %T").split() == ["idle"] * len(NODES)
