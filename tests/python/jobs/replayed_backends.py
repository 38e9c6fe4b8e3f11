"""`replayed_backends.py LIBRARY nccl|nccl2 VERSION...`: drives a stand-in for that backend.

The stand-in calls the plugin as that version of NCCL would, with kernels of planted lengths. There
are three steps for each version's blocking communicator, and three for its non-blocking one.
"""

import ctypes
import itertools
import sys

import torch
import torch.distributed as dist
from muster_observer import native


class Backend:
    def __init__(self, path, kind, version, is_blocking, number):
        self._library = ctypes.CDLL(path)
        self._library.NewBackend.restype = ctypes.c_void_p
        self._library.CallBackend.restype = ctypes.c_bool
        rank, size = dist.get_rank(), dist.get_world_size()
        options = kind == "nccl2", version, is_blocking, rank, size, ctypes.c_uint64(number)
        self._address = ctypes.c_void_p(self._library.NewBackend(*options))
        self._tensor = torch.ones(2)
        members = (ctypes.c_int * size)(*range(size))
        add_backend = native._library.muster_observer_add_backend
        assert add_backend(self._address, 1, members, size, b"") is None

    def call(self, method, kernel_us=1, num_tensors=1):
        """Returns whether it succeeded. Kernels that take no time are refused."""
        return self._library.CallBackend(
            self._address,
            method.encode(),
            ctypes.c_uint64(1000 * kernel_us),
            ctypes.c_void_p(self._tensor._cdata),
            ctypes.c_size_t(num_tensors),
        )

    def batch(self, *calls):
        self.call("startCoalescing")
        for each in calls:
            self.call(*each)
        self.call("endCoalescing")


def main():
    path, kind, *versions = sys.argv[1:]
    dist.init_process_group("gloo")
    optimizer = torch.optim.SGD([torch.zeros(1)])
    ways = itertools.product(map(int, versions), (True, False))
    for number, (version, is_blocking) in enumerate(ways, 1):
        backend = Backend(path, kind, version, is_blocking, number)
        backend.call("allreduce", 100)
        backend.call("broadcast", 300)
        assert not backend.call("allreduce", 0)
        backend.call("allreduce", 700)
        backend.call("allreduce_coalesced", 20, num_tensors=3)
        optimizer.step()
        backend.batch(*[("send", 10), ("recv", 10)] * 2, ("send", 10))
        optimizer.step()
        backend.call("ncclReduce", 40)
        optimizer.step()
    dist.destroy_process_group()


main()
