"""The observer and the plugin together, inside PyTorch's real NCCL."""

import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="PyTorch sees no GPU")

LOOPBACK = {
    "CUDA_VISIBLE_DEVICES": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MAX_CTAS": "2",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
}


def test_each_op_is_counted_once_and_has_the_gpus_time(job):
    torchrun = f"{sys.executable} -m torch.distributed.run --standalone --local-addr 127.0.0.1"
    script = Path(__file__).with_name("jobs") / "on_one_gpu.py"
    job.run(f"muster exec --profile -- {torchrun} --nproc-per-node 2 {script}", env=LOOPBACK)
    print(job.run("muster timings --by rank,group").stdout, job.run("muster ranks").stdout)
    assert job.ask("timings")["dropped"] == 0
    assert job.ask("ranks")["ranks"][0]["gpu_uuid"].startswith("GPU-")

    rows = job.ask("timings --where rank=0 --steps 2:")["timings"]
    assert {(row["op"], row["clock"]): (row["count"], row["bytes"]) for row in rows} == {
        ("all_reduce", "nccl_kernel"): (3, 3 * 64 * 64 * 4),
        ("all_reduce", "cuda_events"): (
            1,
            4096,
        ),  # It follows a graph, whose own op is not counted.
        ("all_to_all", "cuda_events"): (3, 3 * 4096),
        ("send", "nccl_kernel"): (3, 3 * 4096),
        ("recv", "nccl_kernel"): (3, 3 * 4096),
    }
    # The host does not wait for the late rank, so only the GPU's time can hold that wait.
    assert all(row["p50_us"] > 50_000 for row in rows)
