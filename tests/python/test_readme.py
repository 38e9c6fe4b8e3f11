"""Runs the commands that the README shows, and compares what they print with what it shows."""

import re
import sysconfig

import pytest
from harness import ROOT, free_port, wait_for

BLOCKS = re.findall(r"```(sh|console)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def commands_of(kind, block):
    """Each command, with the lines that follow it."""
    parts = block.splitlines() if kind == "sh" else block.split("$ ")[1:]
    return [(line, shown) for line, *shown in map(str.splitlines, parts)]


def shape_of(line):
    """Its words, without what differs from run to run."""
    line = re.sub(r"host \S+,|\b(KiB|MiB|B|ms|us|s)\b", "", line)
    return re.sub(r"[\d.]+", "0", line).split()


def shows(output, shown):
    printed = [shape_of(line) for line in output.splitlines()]
    return all(shape_of(line) in printed for line in shown)


@pytest.mark.parametrize(
    "commands",
    [commands_of(*block) for block in BLOCKS if not block[1].startswith("make ")],
    ids=lambda commands: commands[0][0],
)
def test_a_block_runs_as_it_is_shown(job, commands):
    for name in ("README.md", "examples"):
        (job.directory / name).symlink_to(ROOT / name)
    job.env["PATH"] = f"{sysconfig.get_path('scripts')}:{job.env['PATH']}"
    job.env |= {"GLOO_SOCKET_IFNAME": "lo", "PET_MASTER_PORT": str(free_port())}
    for line, shown in commands:
        if line.endswith("&"):
            job.start("bash -c", f"exec {line.removesuffix('&')}")
            wait_for((job.folder / "connect.json").exists)
            continue
        # A person takes longer to type than the job takes to get this far.
        if line.startswith("muster profile"):
            job.wait_for_step(job.ask("status")["step"] + 3)
        if line == "muster why":
            wait_for(lambda: job.ask("why")["verdict"] == "absent")
        output = job.run("bash -c", line).stdout
        assert shows(output, shown), output
    assert all(process.finish() == 0 for process in job.processes)


def test_the_other_blocks_are_what_ci_itself_runs():
    ci = (ROOT / ".ci" / "run").read_text()
    lines = "".join(block for _, block in BLOCKS if block.startswith("make ")).splitlines()
    assert len(lines) == 4
    assert [line for line in lines if line.partition("#")[0].strip() not in ci] == []
