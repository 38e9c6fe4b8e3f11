"""`why`, `stacks` and `stragglers` on a job that knows nothing of Muster."""

from harness import SEES_HOW_THE_REAPED_ENDED, wait_for
from test_observer import FORK, JOBS, LOOPBACK


def start(job, pair, flags=""):
    script = f"{JOBS / 'faulty.py'} torch._dynamo -- {pair}"
    launch = job.start(f"muster exec {flags} -- {FORK} 4 {script}", env=LOOPBACK)
    job.ask("status --wait")
    job.wait_for_step(10)
    return launch


def test_in_a_pipeline_a_late_rank_an_absent_one_and_one_that_holds_the_gil(job):
    start(job, "pp")
    job.plant("late 1 1 200")
    assert [late["rank"] for late in job.ask("stragglers")["stragglers"]] == [1]

    job.plant("absent 2 0 0")
    why = job.wait_for_verdict()
    assert (why["verdict"], why["culprits"]) == ("absent", [2])
    assert (["recv"], [3]) in [([wait["op"]], wait["ranks"]) for wait in why["chain"]]
    assert "in load_batch" in job.run("muster why").stdout
    main = [stack for stack in job.ask("stacks")["stacks"] if stack["main_thread"]]
    places = {tuple(stack["ranks"]): stack["frames"][0].rpartition(" in ")[2] for stack in main}
    assert places == {(2,): "load_batch", (3,): "recv", (0, 1): "all_reduce"}

    job.plant(None)
    job.wait_for_step(why["step"] + 3)
    job.plant("greedy 0 2 0")
    assert job.wait_for_verdict()["culprits"] == [0]
    [stack] = job.ask("stacks --where rank=0")["stacks"]
    line = int(stack["frames"][0].split(":")[1].split()[0])
    assert "PyDLL" in (JOBS / "faulty.py").read_text().splitlines()[line - 1]
    job.ask("stop")


def test_a_rank_that_issues_another_op_is_the_minority(job):
    launch = start(job, "tp", "--stall-after 2")
    job.plant("wrong 3 2 0")
    why = job.wait_for_verdict()
    assert (why["verdict"], why["culprits"], why["group"]) == ("mismatch", [3], "world")
    assert f"issued broadcast in place of all_reduce #{why['seq']}" in why["message"]
    wait_for(lambda: why["message"] in launch.output and "in broadcast" in launch.output)
    job.ask("stop")


def test_a_rank_that_runs_out_of_data_is_named_and_not_the_peer_that_fails(job):
    launch = start(job, "tp")
    job.plant("done 1 0 0")
    launch.finish()
    why = job.ask("why")
    assert (why["verdict"], why["culprits"]) == ("dead", [1])
    message = why["message"]
    if not SEES_HOW_THE_REAPED_ENDED:
        message = message.replace("ended, and only its launcher knows how,", "exited")
    assert "exited without entering all_reduce" in message
