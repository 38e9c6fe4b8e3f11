import json

import pytest
from harness import ROOT

# Each line's groups were computed by Megatron-Core.
LAYOUTS = (ROOT / "tests" / "data" / "layouts.jsonl").read_text().splitlines()


@pytest.mark.parametrize("line", LAYOUTS, ids=range(len(LAYOUTS)))
def test_plan_reproduces_megatron(job, line):
    layout = json.loads(line)
    flags = " ".join(
        f"--{k} {layout[k]}" for k in ("world", "tp", "cp", "pp", "ep", "etp", "order")
    )
    assert job.run(f"muster plan {flags} --json").stdout == line + "\n"


def test_defaults_and_other_spellings(job):
    plan = job.ask("plan --world 016 --tp 2 --sp 4 --groups", "CP-tp, world")
    assert (plan["world"], plan["cp"], plan["etp"], plan["dp"]) == (16, 4, 2, 2)
    assert plan["groups"] == {
        "tp-cp": [list(range(8)), list(range(8, 16))],
        "world": [list(range(16))],
    }
    assert not job.folder.exists()


def test_the_drawing_of_a_large_layout_is_short_and_plain(job):
    text = job.run("muster plan --world 4096 --tp 8").stdout
    assert "[0-7] [8-15]" in text
    assert "and 4032 more ranks" in text
    assert "\033" not in text
