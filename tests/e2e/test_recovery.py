"""The built-in trainer through restarts: its checkpoint, and a spare host."""

import os
import signal

from harness import wait_for

LAYOUT = "--cp 2 --ep 2"


def losses(job, flags=""):
    """By generation and step."""
    return {
        (row["generation"], row["step"]): row["loss"] for row in job.ask(f"steps {flags}")["steps"]
    }


def assert_it_went_on_as_if_undisturbed(job):
    """Stops the job, and compares its second generation with a run that had one."""
    wait_for(lambda: sum(generation == 2 for generation, _ in losses(job)) >= 20)
    job.ask("stop")
    resumed = {step: loss for (generation, step), loss in losses(job).items() if generation == 2}
    job.run(f"muster run --job calm -n 4 {LAYOUT} --steps {max(resumed) + 1}")
    calm = losses(job, "--job calm")
    assert resumed == {step: calm[1, step] for step in resumed}
    return min(resumed)


def test_after_a_killed_worker_it_goes_on_from_its_checkpoint(job):
    job.start(f"muster run -n 4 {LAYOUT} --max-restarts 1")
    job.ask("status --wait")
    job.wait_for_step(51)
    os.kill(job.pids()[2], signal.SIGKILL)
    first_step = assert_it_went_on_as_if_undisturbed(job)
    assert first_step > 0
    assert first_step % 50 == 0


def test_a_damaged_checkpoint_is_not_believed(job):
    running = job.start(f"muster run -n 4 {LAYOUT} --max-restarts 1")
    job.ask("status --wait")
    job.wait_for_step(51)
    pid = job.pids()[0]
    os.kill(pid, signal.SIGSTOP)  # It is the one that writes.
    [file] = job.folder.glob("*.checkpoint")
    content = bytearray(file.read_bytes())
    content[1000] ^= 1
    file.write_bytes(content)
    os.kill(pid, signal.SIGKILL)
    assert assert_it_went_on_as_if_undisturbed(job) == 0
    assert "is damaged" in running.output


def test_a_spare_takes_over_a_lost_hosts_ranks(job):
    _, agents = job.start_cluster(f"{LAYOUT} --max-restarts 1")
    spares = [job.start(f"muster-worker --spare --host {host} --nproc 2") for host in ("a1", "a2")]
    wait_for(lambda: job.ask("status")["num_spares"] == 2)
    job.wait_for_step(51)
    agents[1].kill()
    assert assert_it_went_on_as_if_undisturbed(job) > 0
    assert [rank["host"] for rank in job.ask("ranks")["ranks"]] == ["n1", "n1", "a1", "a1"]
    assert "spare a1 takes the ranks of host n2" in job.run("muster events").stdout
    assert [spare.finish() for spare in spares] == [0, 0]
