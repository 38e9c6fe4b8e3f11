import ctypes
from contextlib import closing

import pytest
from gpu_job import IS_REHEARSAL, GpuJob


def count_gpus():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    if not IS_REHEARSAL and count_gpus() == 0:
        pytest.fail("no GPU is visible; MUSTER_REHEARSAL=1 runs these on the CPU", pytrace=False)


@pytest.fixture
def job(tmp_path):
    with closing(GpuJob(tmp_path)) as job:
        yield job
