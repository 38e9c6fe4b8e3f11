import ast
from pathlib import Path

import deepspeed
import muster
import pytest
import torch.distributed as dist
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.utils import groups as deepspeed_groups
from megatron.core import parallel_state
from ranks import run_ranks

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
        report([dist.get_process_group_ranks(group) for group in (alone, both)])
        left_over = experts.start_dispatch(torch.ones(1, 1), torch.tensor([[0]]), torch.ones(1, 1))
        """,
    )
    assert reports == [[[0], [0, 1]], [[1], [0, 1]]]
    steps = job.ask("steps")["steps"]
    assert [step["loss"] for step in steps] == [0.5, 1.5, 2.5, 0.5, 1.5, 2.5, None, 7]
    assert steps[-1]["step"] == 99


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
