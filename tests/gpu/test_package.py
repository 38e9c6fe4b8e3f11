"""The Python package on two ranks and a real communicator. The checks are in jobs/.

The tests of a class share their ranks, which the last of them ends.
"""

from contextlib import closing

import pytest
from check_runner import CheckRunner, Launch
from gpu_job import CLOCK, needs_gpu

in_both_modes = pytest.mark.parametrize("static", [False, True], ids=["eager", "static"])
for_calls_that_never_wait = pytest.mark.parametrize("case", ["loss", "static_step"])
for_each_form_of_borrowing = pytest.mark.parametrize("form", ["lend", "borrow", "start_borrow"])


@pytest.fixture(scope="class")
def ranks(request, tmp_path_factory):
    with closing(CheckRunner(tmp_path_factory, request.cls.launch)) as ranks:
        yield ranks


@pytest.fixture
def record(record_property):
    def record(figures):
        for name, value in figures.items():
            record_property(name, value)

    return record


class TestInAJob:
    launch = Launch(in_job=True)

    @in_both_modes
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_autograd_through_dispatch_combine_and_the_loss(self, ranks, dtype, static):
        ranks.run("autograd", dtype=dtype, static=static)

    def test_each_form_of_the_loss(self, ranks):
        ranks.run("losses")

    @in_both_modes
    def test_a_rank_with_no_tokens_and_a_nan_for_its_loss(self, ranks, static):
        ranks.run("no_tokens", static=static)

    def test_a_rank_with_no_rows(self, ranks):
        ranks.run("no_rows")

    def test_fp8(self, ranks):
        ranks.run("fp8")

    @in_both_modes
    def test_overlap(self, ranks, static):
        ranks.run("overlap", static=static)

    def test_a_toggle_times_each_op_by_the_devices_clock(self, ranks, record):
        with ranks.running("train_until_told"):
            job = ranks.job
            try:
                job.advance(3)
                switched_on = job.ask("profile on --wait --timeout 5")["ranks"]
                job.advance(5)
                switched_off = job.ask("profile off --wait --timeout 5")["ranks"]
                job.advance(3)  # By then the GPU has finished every timed op.
            finally:
                job.order("enough")
        print(job.run("muster timings --by rank").stdout)
        timings = job.ask("timings")
        rows = timings["timings"]
        record({f"{row['op']}, median us": row["p50_us"] for row in rows})
        pairs = zip(switched_on, switched_off, strict=True)
        steps = sum(off["applied_step"] - on["applied_step"] for on, off in pairs)
        assert {(row["op"], row["clock"]): row["count"] for row in rows} == {
            ("ep_dispatch", CLOCK): steps,
            ("ep_combine", CLOCK): steps,
            ("ep_dispatch_backward", CLOCK): steps,
            ("ep_combine_backward", CLOCK): steps,
            ("loss_aggregate", CLOCK): 2 * steps,
        }
        assert all(row["p50_us"] > 0 and row["bytes"] > 0 for row in rows)
        assert timings["dropped"] == 0

    def test_repeated_calls_stay_right_and_their_host_time_is_recorded(self, ranks, record):
        record(ranks.run("host_times"))

    @needs_gpu("sync debug mode")
    @for_calls_that_never_wait
    def test_pytorch_sees_no_synchronisation(self, ranks, case):
        ranks.run("under_sync_debug_mode", case=case)

    @needs_gpu("streams")
    @for_calls_that_never_wait
    def test_calls_return_while_the_gpu_is_held(self, ranks, case, record):
        """The sync debug mode sees only PyTorch's own calls, and not libmuster's or NCCL's."""
        record(ranks.run("while_the_gpu_is_held", case=case))

    @needs_gpu("streams")
    @in_both_modes
    def test_a_plan_may_be_dropped_while_another_stream_still_needs_it(self, ranks, static):
        ranks.run("plan_dropped_early", static=static)

    @for_each_form_of_borrowing
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_a_balanced_layer_matches_an_unbalanced_one(self, ranks, dtype, form):
        ranks.run("balancing.autograd", dtype=dtype, form=form)

    @needs_gpu("sync debug mode")
    @for_each_form_of_borrowing
    def test_pytorch_sees_no_synchronisation_in_a_balanced_step(self, ranks, form):
        ranks.run("balancing.under_sync_debug_mode", form=form)

    @needs_gpu("streams")
    @for_each_form_of_borrowing
    def test_borrowing_returns_while_the_gpu_is_held(self, ranks, form):
        ranks.run("balancing.while_the_gpu_is_held", form=form)

    @needs_gpu("graphs")
    def test_a_static_step_in_a_graph(self, ranks):
        ranks.run("graph")

    def test_a_snapshot_never_waits_and_is_not_torn_by_the_next_step(self, ranks, record):
        record(ranks.run("snapshots"))

    def test_calls_beside_ddps_all_reduces(self, ranks):
        ranks.run("beside_ddp")

    def test_the_default_lends_and_a_loans_cost_is_recorded(self, ranks, record):
        record(ranks.run("balancing.cost_of_a_loan"))

    def test_the_job_ends_cleanly(self, ranks):
        assert ranks.end() == [0, 0]


class TestWithNoDaemonAndExpandableSegments:
    launch = Launch(in_job=False, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})

    def test_autograd_over_pytorchs_group(self, ranks):
        ranks.run("autograd", dtype="float32", static=False, group="pytorchs")

    @needs_gpu("graphs")
    @pytest.mark.parametrize("group", ["alone", "pytorchs"])
    def test_a_static_step_in_a_graph(self, ranks, group):
        ranks.run("graph", group=group, is_expandable=True)

    def test_the_ranks_exit_cleanly(self, ranks):
        assert ranks.end() == [0, 0]
