"""Two hosts with addresses of their own, in network namespaces that the test makes."""

import json
import sys

import pytest

ADDRESSES = {"n1": "192.0.2.1", "n2": "192.0.2.2"}


@pytest.fixture
def on(network):
    """For each host, the prefix that runs a command there. Its name resolves to 127.0.1.1."""
    for host in ADDRESSES:
        network.add(host)
    return {host: network.on(host) for host in ADDRESSES}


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


def test_a_flag_overrides_the_address_at_which_workers_meet(job, on):
    others = {"n1": "192.0.2.101", "n2": "192.0.2.102"}
    job.start(f"{on['n1']} musterd --world 2 --listen 192.0.2.1:0")
    for host, address in others.items():
        job.run(f"{on[host]} ip address add {address}/24 dev eth0")
        job.start(f"{on[host]} muster-worker --nproc 1 --address {address}")
    job.client = on["n1"]
    job.ask("status --wait")
    job.wait_for_step(1)
    assert {host["name"]: host["address"] for host in job.ask("topology")["hosts"]} == others
    connections = job.run(f"{on['n2']} ss --tcp --numeric").stdout
    assert any(f"{address}:" in connections for address in others.values())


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
