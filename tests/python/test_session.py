import ast
import sys
from pathlib import Path

import deepspeed
import muster
import pytest
import torch.distributed as dist
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.utils import groups as deepspeed_groups
from harness import wait_for
from megatron.core import parallel_state
from ranks import run_ranks

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.

# Without PyTorch, which must not even be importable.
GETTERS = """
    import sys
    sys.modules["torch"] = None
    import muster
    session = muster.init()
    assert muster.init() is session and session.device == "cpu"
    axes = {"tensor": "tp", "pipeline": "pp", "data": "dp", "sequence": "cp", "expert": "ep"}
    report({
        axis: [
            getattr(session, f"get_{word}_parallel_rank")(),
            getattr(session, f"get_{word}_parallel_world_size")(),
            session.group_ranks(axis),
        ]
        for word, axis in axes.items()
    })
"""


def place_in(group):
    return [group.rank(), group.size(), dist.get_process_group_ranks(group)]


@pytest.mark.parametrize(("tp", "cp", "pp", "ep", "etp"), [(2, 1, 2, 2, 2), (2, 2, 1, 4, 1)])
def test_the_getters_agree_with_megatron_cores(run_script, tp, cp, pp, ep, etp):
    ours = run_script(f"-n 8 --tp {tp} --cp {cp} --pp {pp} --ep {ep} --etp {etp}", GETTERS)

    def compare(rank):
        parallel_state.initialize_model_parallel(
            tp,
            pp,
            context_parallel_size=cp,
            expert_model_parallel_size=ep,
            expert_tensor_parallel_size=etp,
            create_gloo_process_groups=False,
        )
        names = {
            "tp": "tensor_model",
            "pp": "pipeline_model",
            "dp": "data",
            "cp": "context",
            "ep": "expert_model",
        }
        for axis, name in names.items():
            place, size, group = (
                getattr(parallel_state, f"get_{name}_parallel_{what}")()
                for what in ("rank", "world_size", "group")
            )
            assert ours[rank][axis] == [place, size, dist.get_process_group_ranks(group)]

    run_ranks(8, compare)


def test_the_getters_agree_with_deepspeeds_pipeline_grid(run_script):
    ours = run_script("-n 8 --tp 2 --pp 2", GETTERS)

    def compare(rank):
        deepspeed.comm.init_distributed("gloo", verbose=False)
        grid = PipelineParallelGrid(PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=2))
        for axis, name in {"tp": "slice", "pp": "pipe", "dp": "data"}.items():
            place, size, group = (
                getattr(grid, f"get_{name}_parallel_{what}")()
                for what in ("rank", "world_size", "group")
            )
            assert ours[rank][axis] == [place, size, dist.get_process_group_ranks(group)]

    run_ranks(8, compare)


def test_the_getters_agree_with_deepspeeds_ulysses_and_expert_groups(run_script):
    ours = run_script("-n 4 --sp 2 --ep 2", GETTERS)

    def compare(rank):
        deepspeed.comm.init_distributed("gloo", verbose=False)
        deepspeed_groups._create_expert_and_data_parallel(2)
        assert ours[rank]["ep"] == place_in(
            deepspeed_groups._get_expert_parallel_group("ep_size_2")
        )
        parallel_state_sp.initialize_sequence_parallel(2)
        assert ours[rank]["cp"] == place_in(parallel_state_sp.get_sequence_parallel_group())

    run_ranks(4, compare)


def test_a_job_with_torch_uses_named_groups_and_survives_its_data_loader(job, run_script):
    reports = run_script(
        "-n 2 --ep 2",
        """
        import gc, muster, pytest, torch, torch.distributed as dist
        from torch.utils.checkpoint import checkpoint
        session = muster.init(groups=["ep"])
        experts = muster.ExpertParallel(2, max_tokens=2, capacity=2)

        class Numbers(torch.utils.data.Dataset):
            def __len__(self):
                return 3
            def __getitem__(self, index):
                with session.timed("load"), pytest.raises(muster.StateError, match="forked"):
                    muster.aggregate_loss(torch.ones(()), 1)
                globals().pop("experts", None), gc.collect()
                return float(index + session.get_expert_parallel_rank())

        for _ in range(2):
            for batch in torch.utils.data.DataLoader(Numbers(), num_workers=1):
                muster.aggregate_loss(batch.float(), 1)
                session.step()

        experts.dispatch(torch.ones(2, 1), torch.tensor([[0], [0]]), torch.ones(2, 1))
        with pytest.raises(muster.ResourceError, match="capacity"):
            session.step()
        with pytest.raises(muster.ArgumentError, match="zp"):
            session.process_group("zp")
        alone, both = session.process_group("edp"), session.process_group("ep")
        assert session.process_group("tp") is alone
        with pytest.raises(muster.ArgumentError):
            muster.aggregate_loss(None, 1)
        muster.aggregate_loss(torch.tensor(7.0), 1, both)  # A torch group reports its loss too.
        session.step(100)

        layer = muster.ExpertParallel(4, name="checkpointed")
        def block(tokens):
            session.report_experts("other", torch.tensor([1, 0, 2, 0, 3, 0, 4, 0])[::2], 1)
            rows, weights, plan = layer.dispatch(tokens, torch.tensor([[3]]), torch.ones(1, 1))
            return layer.combine(rows, plan, weights).square()
        for reentrant in (False, True):
            tokens = torch.ones(1, 1, requires_grad=True)
            checkpoint(block, tokens, use_reentrant=reentrant).sum().backward()
        session.report_experts("other", torch.ones(4, dtype=torch.int32), torch.tensor(3))
        session.report_experts("other", [0, 0, 0, 10], torch.tensor(5))
        for problem, *bad in [
            ("float32 .4. but must be int32", torch.ones(4)),
            ("must be .experts.", torch.ones(2, 2).long()),
            ("counts.1. is -1", torch.tensor([1, -1])),
            ("counts is on meta", torch.ones(4, device="meta")),
            ("dropped is on meta", [1], torch.ones(1, device="meta")),
        ]:
            with pytest.raises(muster.ArgumentError, match=problem):
                session.report_experts("bad", *bad)

        report([dist.get_process_group_ranks(group) for group in (alone, both)])
        left_over = experts.start_dispatch(torch.ones(1, 1), torch.tensor([[0]]), torch.ones(1, 1))
        """,
    )
    assert reports == [[[0], [0, 1]], [[1], [0, 1]]]
    steps = job.ask("steps")["steps"]
    assert [step["loss"] for step in steps] == [0.5, 1.5, 2.5, 0.5, 1.5, 2.5, None, 7]
    assert steps[-1]["step"] == 99
    checkpointed, other, overflowed = job.ask("experts")["layers"]
    assert checkpointed["rows_per_expert"] == [0, 0, 0, 4]
    assert (other["rows_per_expert"], other["dropped"]) == ([6, 10, 14, 38], 20)
    assert (overflowed["name"], overflowed["dropped"]) == ("unnamed0", 2)


def test_a_job_without_torch_reports_its_experts(job, run_script):
    run_script(
        "-n 2 --ep 2",
        """
        import sys
        sys.modules["torch"] = None
        import muster
        session = muster.init()
        session.report_experts("layer12", [45, 40, 5, 10], dropped=3)
        session.report_experts("<b>\\x1b[2J", range(3))
        refusals = []
        for bad in [(1, [1]), ("a", 1), ("a", {0: 1}), ("a", [1, 0.5]), ("a", [-1]), ("a", [])]:
            try:
                session.report_experts(*bad)
            except muster.ArgumentError as error:
                refusals.append(str(error).partition(" but")[0])
        assert refusals == [
            "layer is 1", "counts is a int", "counts is a dict", "counts[1] is 0.5",
            "counts[0] is -1", "counts has 0 numbers",
        ], refusals
        """,
    )
    answer = job.ask("experts")  # The job has ended, and its daemon with it.
    odd, layer = answer["layers"]
    assert (odd["name"], odd["imbalance"], odd["placement"]) == ("<b>?[2J", None, None)
    assert (layer["rows_per_expert"], layer["rows_per_rank"]) == ([90, 80, 10, 20], [170, 30])
    assert (layer["rows"], layer["dropped"], layer["imbalance"]) == (200, 6, 1.7)
    assert sorted(layer["placement"]["experts_per_rank"]) == [[0, 2], [1, 3]]
    assert layer["placement"]["gain"] == answer["gain"] == pytest.approx(70 / 170)
    assert "would take 41.2% of the rows" in job.run("muster experts").stdout
    assert "Moving 2 experts" in job.run("muster experts --layer layer12").stdout
    assert "does not divide" in job.run("muster experts --layer", "<b>\x1b[2J").stdout
    assert "no layer named 'x'" in job.run("muster experts --layer x", status=1).stderr


PAUSES = """
import contextlib, muster, os, time
def pause(name):
    while not os.path.exists(name):
        time.sleep(0.01)
session = muster.init()
session.step()
with session.phase("checkpoint"):
    with contextlib.suppress(KeyError), session.phase("inner"):
        raise KeyError
    pause("saved")
pause("done")
"""


def test_a_phase_is_no_stall_for_as_long_as_its_block_lasts(job):
    running = job.start("muster run -n 1 --", sys.executable, "-c", PAUSES)
    job.ask("status --wait")
    wait_for(lambda: "in the phase 'checkpoint'" in job.ask("why")["message"])
    (job.directory / "saved").touch()
    assert job.wait_for_verdict()["verdict"] == "stuck"
    (job.directory / "done").touch()
    assert running.finish() == 0


def test_ctrl_c_ends_a_wait_for_a_named_group(run_script):
    assert run_script(
        "-n 2",
        """
        import muster, signal, threading
        session = muster.init()
        if session.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                muster.init(groups=["dp"])
            except KeyboardInterrupt:
                report("interrupted")
        """,
    ) == ["interrupted"]


def test_a_worker_may_exit_while_a_thread_of_its_waits(run_script):
    assert run_script(
        "-n 2",
        """
        import muster, threading, time
        os.environ["MUSTER_OP_TIMEOUT"] = "0.5"

        class Lingering:  # The wait ends while the interpreter is being torn down.
            def __del__(self, sleep=time.sleep):
                sleep(1)

        if muster.init().rank == 0:
            time.lingering = Lingering()
            threading.Thread(target=muster.init, args=[["dp"]], daemon=True).start()
            time.sleep(0.1)
            report("leaving")
        """,
    ) == ["leaving"]


def test_outside_a_job_init_says_how_to_start_one():
    with pytest.raises(muster.StateError, match="muster run"):
        muster.init()


@pytest.mark.parametrize(
    "imports",
    [
        "muster, torch, grpc, google.protobuf.descriptor_pb2",
        "google.protobuf.descriptor_pb2, grpc, torch, muster",
    ],
)
def test_it_works_before_and_after_torch_grpcio_and_protobuf(run_script, imports):
    reports = run_script(
        "-n 2",
        f"""
        import {imports}
        session = muster.init()
        ones = torch.ones(1)
        torch.distributed.all_reduce(ones, group=session.process_group("dp"))  # PyTorch's Gloo.
        client = muster.Client()
        job = json.loads(pathlib.Path(os.environ["MUSTER_JOB"], "connect.json").read_text())
        with grpc.insecure_channel(job["address"], [("grpc.enable_http_proxy", 0)]) as channel:
            ask = channel.unary_unary("/grpc.health.v1.Health/Check")
            serving = ask(b"", metadata=[("authorization", "Bearer " + job["token"])])
            state = client.status(wait=True)["state"]
        report([muster.aggregate_loss(ones, 1).item(), serving.hex(), state])
        """,
    )
    assert reports == [[2, "0801", "running"]] * 2


def test_the_package_ships_its_types_and_they_name_all_that_the_extension_has(job):
    package = Path(muster.__file__).parent
    assert (package / "py.typed").exists()
    declared = set()
    for node in ast.parse((package / "_core.pyi").read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            declared.add(node.name)
        if isinstance(node, ast.ClassDef):
            members = (getattr(m, "name", None) or m.target.id for m in node.body)
            wanted = {name for name in members if name[0] != "_"}
            assert {n for n in vars(getattr(muster._core, node.name)) if n[0] != "_"} == wanted
    assert {name for name in vars(muster._core) if name[0] != "_"} == declared
    assert all(getattr(muster, name) for name in muster.__all__)
    assert job.run("muster --version").stdout.split() == ["muster", muster.__version__]


def test_a_cpu_group_is_refused_where_pytorchs_gloo_is_global(job):
    script = "import torch, muster; muster.init(); muster.aggregate_loss(torch.ones(()), 1, 'dp')"
    line = f"muster run -n 2 -- {sys.executable} -c"
    failed = job.run(line, script, status=1, env={"TORCH_USE_RTLD_GLOBAL": "1"})
    assert "libtorch_cpu.so hides it" in failed.stderr
