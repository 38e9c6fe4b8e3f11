"""What Muster takes from Slurm's variables. tests/deploy has it on a real Slurm."""

from harness import TEST_WORKER, wait_for


def on_node(name, address, pattern="switch.switch.node"):
    return {
        "SLURMD_NODENAME": name,
        "SLURM_TOPOLOGY_ADDR": address,
        "SLURM_TOPOLOGY_ADDR_PATTERN": pattern,
    }


def hosts(job):
    return [(host["name"], host["location"]) for host in job.ask("topology")["hosts"]]


def test_tasks_share_the_first_ones_daemon_and_are_ordered_by_their_switches(job):
    tasks = [
        ("", on_node("n1", "top.leaf2.n1")),
        ("", on_node("n2.example.org", "top.leaf1.n2.example.org")),
        ("", on_node("n3", "n3", "node")),
        ("", on_node("n4", "..n4")),
        ("", on_node("n5", "w" * 300 + ".leaf3.n5")),
        ("--host mine --location rack", on_node("n6", "top.leaf1.n6")),
    ]
    runs = [
        job.start(f"muster run --world 6 -n 1 {flags} -- true", env=node | {"SLURM_PROCID": str(i)})
        for i, (flags, node) in enumerate(tasks)
    ]
    assert [run.finish() for run in runs] == [0] * 6
    assert hosts(job) == [
        ("n3", None),
        ("n4", None),
        ("mine", "rack"),
        ("n2.example.org", "top.leaf1"),
        ("n1", "top.leaf2"),
        ("n5", "w" * 249 + ".leaf3"),
    ]


def test_exec_takes_the_same_name_and_location(job):
    variables = on_node("n7", "block2.n7", "block.node") | {"RANK": "0", "WORLD_SIZE": "1"}
    job.run(f"muster exec -- {TEST_WORKER} coordinates", env=variables)
    assert hosts(job) == [("n7", "block2")]


def test_on_a_node_the_daemon_outlasts_sigterm_to_record_the_end(job):
    daemon = job.start("musterd --world 1", env={"SLURMD_NODENAME": "n1"})
    agent = job.start("muster-worker -- sleep 600")
    job.ask("status --wait")
    daemon.terminate()
    wait_for(lambda: "SIGTERM" in daemon.output)
    agent.terminate()
    assert daemon.finish() == 1
    assert "SIGTERM" in job.ask("status")["failure"]["message"]
