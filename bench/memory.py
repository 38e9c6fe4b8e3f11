import os
import sys

TUNABLES = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736:glibc.malloc.hugetlb=1"


def reuse_freed_memory() -> None:
    """Starts this script again with a malloc that keeps what is freed, and uses huge pages.

    Otherwise PyTorch's CPU times are mostly page faults, which Muster's own pool avoids.
    """
    if os.environ.get("GLIBC_TUNABLES") != TUNABLES:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": TUNABLES})
