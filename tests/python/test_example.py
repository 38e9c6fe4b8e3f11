import sys

import pytest
from harness import ROOT

EXAMPLE = ROOT / "examples" / "train_moe.py"


def test_the_example_learns_and_its_layout_changes_no_loss(job):
    curves = []
    for layout in ("-n 1", "-n 4 --cp 2 --ep 2"):
        job.run(
            f"muster run {layout} --",
            sys.executable,
            EXAMPLE,
            ROOT / "README.md",
            "--steps",
            30,
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        curves.append([step["loss"] for step in job.ask("steps")["steps"]])
    alone, parallel = curves
    assert len(alone) == 30
    assert alone[-1] < 0.7 * alone[0]
    assert parallel == pytest.approx(alone, rel=2e-3)
