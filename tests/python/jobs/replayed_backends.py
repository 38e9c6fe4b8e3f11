"""Drives stand-ins for PyTorch's NCCL backends, which call the plugin as NCCL would."""

import ctypes

import torch
import torch.distributed as dist
from muster_observer import native


class Backend:
    """With `is_hooked` false, it is a library's own communicator, of which c10d knows nothing."""

    def __init__(self, path, kind, version, *, id, is_blocking=True, is_hooked=True, size=None):
        self._library = ctypes.CDLL(path)
        self._library.NewBackend.restype = ctypes.c_void_p
        self._library.CallBackend.restype = ctypes.c_bool
        rank, size = dist.get_rank(), size or dist.get_world_size()
        options = kind == "nccl2", version, is_blocking, rank % size, size, ctypes.c_uint64(id)
        self._address = ctypes.c_void_p(self._library.NewBackend(*options))
        self._tensor = torch.ones(2)
        if is_hooked:
            members = (ctypes.c_int * size)(*(range(size) if size > 1 else [rank]))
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

    def num_events(self):
        return self._library.NumEvents(self._address)
