"""Two hosts with addresses of their own, in network namespaces that the test makes."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import wait_for

ADDRESSES = {"n1": "192.0.2.1", "n2": "192.0.2.2"}


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def on(tmp_path):
    """For each host, the prefix that runs a command there. Its name resolves to 127.0.1.1."""
    if not shutil.which("ip") or os.geteuid() != 0:
        pytest.skip("network namespaces need root and iproute2")
    spaces = {host: f"muster-test-{os.getpid()}-{host}" for host in ADDRESSES}
    try:
        try:
            for space in spaces.values():
                ip(f"netns add {space}")
                ip(f"netns exec {space} unshare --uts --mount true")
        except subprocess.CalledProcessError as refusal:
            pytest.skip(f"namespaces cannot be used here: {refusal.stderr.decode().strip()}")
        ip(f"-n {spaces['n1']} link add eth0 type veth peer name eth0 netns {spaces['n2']}")
        prefixes = {}
        for host, space in spaces.items():
            ip(f"-n {space} address add {ADDRESSES[host]}/24 dev eth0")
            ip(f"-n {space} link set eth0 up")
            ip(f"-n {space} link set lo up")
            hosts, script = tmp_path / f"{host}.hosts", tmp_path / f"{host}.sh"
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {host}\n")
            script.write_text(f'hostname {host} && mount --bind {hosts} /etc/hosts && exec "$@"')
            prefixes[host] = f"ip netns exec {space} unshare --uts --mount sh {script}"
        for space in spaces.values():
            link = ["ip", "-n", space, "link", "show", "eth0"]
            wait_for(lambda link=link: b"state UP" in subprocess.check_output(link))
        yield prefixes
    finally:
        for space in spaces.values():
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "n1:7000", "[::]:7000 --advertise 192.0.2.1:7000"])
def test_hosts_train_together_over_tls_and_never_hear_of_loopback(job, on, listen):
    job.start(f"{on['n1']} musterd --world 4 --ep 4 --listen {listen}")
    for host in ADDRESSES:
        job.start(f"{on[host]} muster-worker --nproc 2 --steps 3")
    assert [process.finish() for process in job.processes] == [0, 0, 0]

    info = job.connect_info()
    assert info["address"].startswith("192.0.2.1:")
    assert "BEGIN CERTIFICATE" in info["certificate"]
    topology = job.run(f"{on['n2']} muster topology").stdout
    for host, address in ADDRESSES.items():
        assert f"{host} ({address})" in topology


def test_the_same_selftest_command_on_each_host_checks_them_together(job, on):
    line = "muster selftest -n 1 --world 2 --listen 0.0.0.0:0 --json"
    for _ in range(2):  # The second run finds the first one's folder.
        hosts = [job.start(f"{on[host]} {line}") for host in ADDRESSES]
        assert [host.finish() for host in hosts] == [0, 0]
        lines = "".join(host.output for host in hosts).splitlines()
        (report,) = (json.loads(line) for line in lines if line.startswith("{"))
        assert (report["passed"], report["world"]) == (True, 2)


def test_the_package_finds_its_peers_under_plain_torchrun(job, on):
    script = job.directory / "script.py"
    script.write_text(
        "import muster, os, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "del os.environ['GLOO_SOCKET_IFNAME']  # PyTorch needs it here.\n"
        "own = torch.tensor(dist.get_rank() + 1.0)\n"
        "assert muster.aggregate_loss(own, 1, dist.group.WORLD) == 1.5\n"
        "dist.destroy_process_group()\n"
    )
    for rank, (host, master) in enumerate([("n1", "n1"), ("n2", ADDRESSES["n1"])]):
        job.start(
            f"{on[host]} {sys.executable} -m torch.distributed.run --nnodes 2 --node-rank {rank} "
            f"--master-addr {master} {script}",
            env={"GLOO_SOCKET_IFNAME": "eth0"},
        )
    assert [process.finish() for process in job.processes] == [0, 0]


def test_exec_on_each_host_finds_the_others_from_the_launch_line(job, on):
    script = job.directory / "script.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(1))\n"
        "dist.destroy_process_group()\n"
    )
    for rank, host in reversed(list(enumerate(ADDRESSES))):
        job.start(
            f"{on[host]} muster exec --profile all_reduce -- {sys.executable} "
            f"-m torch.distributed.run --nnodes 2 --node-rank {rank} "
            f"--master-addr {ADDRESSES['n1']} {script}",
            env={"GLOO_SOCKET_IFNAME": "eth0"},
        )
    assert [process.finish() for process in job.processes] == [0, 0]
    assert not any("muster:" in process.output for process in job.processes)
    assert job.connect_info()["address"].startswith(ADDRESSES["n1"])
    assert "BEGIN CERTIFICATE" in job.connect_info()["certificate"]
    status = json.loads(job.run(f"{on['n1']} muster status --json").stdout)
    assert (status["state"], status["num_observed"]) == ("finished", 2)
    rows = json.loads(job.run(f"{on['n1']} muster timings --by host --json").stdout)["timings"]
    assert [(row["host"], row["count"]) for row in rows] == [("n1", 1), ("n2", 1)]
