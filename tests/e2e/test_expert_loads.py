"""What `muster experts` says about spare experts."""

import pytest
from test_old_folders import restore


def test_the_what_if_foretells_what_spare_experts_then_gain(job):
    def train(flags):
        job.run(f"muster run -n 4 --ep 2 --steps 20 {flags}")
        answer = job.ask("experts")  # The job has ended, and its daemon with it.
        [layer] = answer["layers"]
        return answer, layer, job.run("muster experts --layer moe").stdout

    answer, plain, text = train("")
    before = plain["balancing"]
    assert (before["spare_experts"], before["loans"], before["gain"]) == (0, 0, 0)
    assert before["rows_per_rank"] == plain["rows_per_rank"]
    assert before["imbalance_after"] == before["imbalance_before"] > plain["imbalance"]
    assert [each["spare_experts"] for each in plain["what_if"]] == [1, 2, 4]
    assert (plain["what_if_from"], answer["lending_gain"]) == ("dispatches", None)
    foretold = plain["what_if"][0]
    assert answer["what_if"][0] == {"spare_experts": 1, "gain": pytest.approx(foretold["gain"])}
    assert f"spare_experts=1 would take {foretold['gain']:.1%} of the rows" in text

    answer, balanced, text = train("--spare-experts 1")
    after = balanced["balancing"]
    assert (after["spare_experts"], after["dispatches"]) == (1, 40)  # Of two groups.
    assert after["loans"] > 0
    # Rounding may route a token or two differently.
    assert balanced["rows_per_expert"] == pytest.approx(plain["rows_per_expert"], abs=5)
    for figure in ("imbalance_before", "imbalance_after", "gain"):
        assert after[figure] == pytest.approx(foretold[figure], abs=0.005)
    assert after["imbalance_after"] < after["imbalance_before"]
    assert sum(after["rows_per_rank"]) == balanced["rows"]
    assert (balanced["what_if"], balanced["what_if_from"], answer["what_if"]) == ([], None, [])
    assert f"Lending has taken {answer['lending_gain']:.1%} of the rows" in text
    assert "ROWS AFTER LENDING" in text


def test_a_released_job_gets_an_estimate_from_its_totals(job):
    restore(job, "finished")
    answer = job.ask("experts")
    [layer] = answer["layers"]
    assert (layer["balancing"], layer["what_if_from"], answer["what_if"]) == (None, "totals", [])
    assert layer["what_if"][0]["gain"] == pytest.approx(49 / 1001)
    assert "only in eager mode" in job.run("muster experts").stdout
