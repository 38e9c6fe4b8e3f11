"""The built-in trainer's --spare-experts."""

import pytest
from harness import BUILD


def test_it_lends_experts_and_changes_no_loss(job):
    def train(flags):
        job.run(f"muster run -n 8 --cp 2 --ep 4 --steps 20 --profile ep_borrow_backward {flags}")
        has_lent = job.ask("timings")["timings"] != []
        return has_lent, [step["loss"] for step in job.ask("steps")["steps"]]

    has_lent, plain = train("")
    assert (has_lent, len(plain)) == (False, 20)
    balanced = train("--spare-experts 1")
    assert balanced == (True, pytest.approx(plain, rel=1e-4))
    assert train("--spare-experts 1") == balanced


@pytest.mark.parametrize(
    ("line", "status", "named"),
    [
        ("muster run -n 2 --ep 2 --spare-experts -1", 2, "-1"),
        ("muster run -n 2 --ep 2 --spare-experts two", 2, "'two'"),
        ("muster-worker --spare-experts 9", 2, "9"),
        ("muster run -n 2 --spare-experts 1", 2, "--ep"),
        ("muster run -n 2 --ep 2 --spare-experts 1 -- true", 2, "COMMAND"),
        ("muster-worker --guests --spare-experts 1", 2, "--guests"),
        ("muster selftest --spare-experts=1", 2, "not expected"),
        (f"{BUILD}/libexec/muster-trainer --spare-experts 9", 1, "'9'"),
        (f"{BUILD}/libexec/muster-trainer --spare-experts 1x", 1, "'1x'"),
    ],
    ids=lambda value: str(value).removeprefix(f"{BUILD}/libexec/"),
)
def test_what_cannot_work_is_refused_before_anything_starts(job, line, status, named):
    errors = job.run(line, status=status).stderr
    assert "--spare-experts" in errors
    assert named in errors
    assert not job.folder.exists()
