"""deploy/systemd, under a real systemd that is PID 1 of each of three hosts."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import release
from container import Container
from harness import ROOT, wait_for

UNITS = ROOT / "deploy" / "systemd"
SYSTEMD = Path("/usr/lib/systemd/systemd")
DAEMON = "musterd@run1.service"
WORKER = "muster-worker@run1.service"
# It sees no unit of this machine's, and cannot change the kernel's settings, modules or clock.
LIMITED = ["setpriv", "--bounding-set", "-sys_boot,-sys_module,-sys_time,-sys_rawio,-syslog"]
SETUP = """
mkdir -p sys run var/lib var/tmp root home
mount -t tmpfs sys sys
mkdir -p sys/fs/cgroup
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 run run
mount --make-shared run # As after a boot. Credentials reach a unit through it.
chmod 1777 tmp var/tmp
echo muster:x:900:900::/:/usr/sbin/nologin >>etc/passwd
echo muster:x:900: >>etc/group
"""


@pytest.fixture
def cgroup(_namespaces):
    """A new one, under this process's own."""
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    root = next((where for _, where, kind, *_ in mounts if kind == "cgroup2"), None)
    if not SYSTEMD.exists() or not root or not os.access(root, os.W_OK):
        pytest.skip("this needs systemd, and a cgroup2 that can be written")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].split()[0]
    folder = Path(root + own) / f"muster-test-{os.getpid()}"
    folder.mkdir()
    yield folder

    def is_removed():
        for inner, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(inner)
        return not folder.exists()

    wait_for(is_removed)


@pytest.fixture
def boot(tmp_path, network, cgroup):
    """Starts a host that has these of the credentials, and this unit."""
    muster = release.unpack(tmp_path / "muster")
    line = f"{muster}/bin/muster credentials --address 192.0.2.1:7000 -o {tmp_path}/credentials"
    subprocess.run(line.split(), check=True)
    hosts = []

    def start(name, unit, credentials):
        network.add(name)
        units, settings = tmp_path / name / "units", tmp_path / name / "settings"
        shutil.copytree(UNITS, units)
        for target in ("basic", "default", "network-online", "sysinit"):
            (units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
        (units / "service.d").mkdir()  # There is no journal.
        (units / "service.d/output.conf").write_text("[Service]\nStandardOutput=append:/run/output")
        settings.mkdir(mode=0o700)
        for file in (UNITS / "job.env", *(tmp_path / "credentials").glob(credentials)):
            shutil.copy(file, settings)
        (cgroup / name).mkdir()
        enter = tmp_path / name / "enter.sh"
        enter.write_text(f'echo $$ >{cgroup / name}/cgroup.procs && exec "$@"')
        mounts = {"/opt/muster": muster, "/etc/muster/run1": settings, "/etc/units": units}
        host = Container(
            tmp_path / name,
            f"sh {enter} {network.on(name)}",
            name,
            [str(SYSTEMD), "--system", "--log-target=null"],
            mounts={inside: (outside, "ro") for inside, outside in mounts.items()},
            env={
                "PATH": "/opt/muster/bin:/usr/bin",
                "container": "test",
                "SYSTEMD_UNIT_PATH": "/etc/units",
                "SYSTEMD_GENERATOR_PATH": "/nowhere",
            },
            user=LIMITED,
            setup=SETUP,
            read_only=False,
        )
        hosts.append(host)
        wait_for(lambda: Path(f"/proc/{host.pid}/root/run/systemd/private").exists())
        verified = host.run("systemd-analyze", "verify", "--man=no", unit)
        assert verified.stdout + verified.stderr == ""
        host.run("systemctl", "start", unit)
        return host

    yield start
    for host in hosts:
        print(host.run("cat", "/run/output", status=None).stdout)
        host.close()


def show(host, unit, name):
    return host.run("systemctl", "show", "--value", "-p", name, unit).stdout.strip()


def test_the_units_run_one_job_through_restarts(boot):
    head = boot("head", DAEMON, "*")
    first, second = (boot(name, WORKER, "agent.json") for name in ("n1", "n2"))

    def ask(command):
        line = f"muster {command} --credentials /etc/muster/run1 --json"
        return json.loads(head.run(*line.split(), status=None).stdout or "{}")

    def wait_for_steps(generation):
        def step():
            status = ask("status")
            is_running = (status.get("state"), status.get("generation")) == ("running", generation)
            return status["step"] if is_running else 0

        earlier = wait_for(step)
        wait_for(lambda: step() > earlier)

    def kill(host, unit):
        host.run("kill", "-KILL", show(host, unit, "MainPID"))
        wait_for(lambda: show(host, unit, "NRestarts") == "1")

    wait_for_steps(generation=1)
    for host, unit in ((head, DAEMON), (first, WORKER)):
        status = host.run("cat", f"/proc/{show(host, unit, 'MainPID')}/status").stdout
        assert "Uid:\t0\t" not in status
        assert "NoNewPrivs:\t1" in status
    kill(head, DAEMON)
    wait_for_steps(generation=1)
    second.run("systemctl", "restart", WORKER)
    wait_for_steps(generation=2)
    kill(first, WORKER)
    wait_for_steps(generation=3)

    assert ask("stop")["state"] == "finished"
    for host in (first, second):
        wait_for(lambda host=host: show(host, WORKER, "ActiveState") == "inactive")
    head.run("systemctl", "restart", DAEMON)
    assert wait_for(lambda: ask("status"))["state"] == "finished"
    first.run("systemctl", "start", WORKER)
    wait_for(lambda: show(first, WORKER, "ActiveState") == "failed")
    assert "job has ended" in first.run("cat", "/run/output").stdout
