"""Prints how long N clients of PyTorch's TCPStore take to learn their ranks. Usage: tcp_store.py N

Each connects, takes a rank, and reads one key once all have. The store looks up the name of every
client, so this runs in namespaces of its own, in which /etc/hosts has the answer.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from datetime import timedelta


def join(num_clients: int) -> float:
    from torch.distributed import TCPStore

    patience = timedelta(minutes=1)
    server = TCPStore("127.0.0.1", 0, None, True, patience, wait_for_workers=False)
    start = time.perf_counter()
    clients = [
        TCPStore("127.0.0.1", server.port, None, False, patience, wait_for_workers=False)
        for _ in range(num_clients)
    ]
    ranks = [client.add("ranks", 1) for client in clients]
    server.set("world", str(len(ranks)))
    for client in clients:
        client.get("world")
    return time.perf_counter() - start


def main() -> None:
    if "--isolated" in sys.argv:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        print(statistics.median(join(int(sys.argv[1])) for _ in range(3)))
        return
    with tempfile.NamedTemporaryFile("w") as hosts:
        print("127.0.0.1 localhost\n::ffff:127.0.0.1 localhost", file=hosts, flush=True)
        script = 'ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@" --isolated'
        command = ["unshare", "-rmn", "sh", "-c", script, hosts.name, sys.executable, *sys.argv]
        sys.exit(os.spawnvp(os.P_WAIT, command[0], command))


if __name__ == "__main__":
    main()
