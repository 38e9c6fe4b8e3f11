"""What the report says of the hardware and the software."""

import platform
import subprocess
import sys
from pathlib import Path

from gpu_check import CannotCheckError

# In a process of its own, so that the runner holds no CUDA context.
ASK_PYTORCH = """
import sys, torch
if sys.argv[1] == "cuda":
    torch.cuda.init()
    gpu = torch.cuda.get_device_properties(0)
    print(f"GPU: {gpu.name}, {gpu.total_memory >> 30} GiB, 1 of {torch.cuda.device_count()}")
    print("NCCL", ".".join(map(str, torch.cuda.nccl.version())), end=", ")
print("PyTorch", torch.__version__)
"""


def output_of(*line: str) -> str:
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode != 0:
        raise ChildProcessError((done.stderr + done.stdout).strip() or f"status {done.returncode}")
    return done.stdout.strip()


def describe_machine(is_rehearsal: bool) -> list[str]:
    if is_rehearsal:
        lines = ["GPU: none. This is a rehearsal on the CPU."]
    else:
        try:
            drivers = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        except OSError as error:
            raise CannotCheckError(f"no GPU can be used: nvidia-smi failed: {error}") from None
        lines = [f"Driver: {drivers.splitlines()[0]}"]
    try:
        found = output_of(sys.executable, "-c", ASK_PYTORCH, "cpu" if is_rehearsal else "cuda")
    except ChildProcessError as error:
        raise CannotCheckError(
            f"{sys.executable} needs a PyTorch that works here: {error}"
        ) from None
    return [*lines, *f"{found}, Python {platform.python_version()}".splitlines()]


def describe_checkout() -> list[str]:
    """The tests in Python are the checkout's, and need not be of the kit's commit."""
    try:
        commit = output_of(
            "git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"
        )
    except OSError:
        return []
    return [f"Checkout: commit {commit}"]
