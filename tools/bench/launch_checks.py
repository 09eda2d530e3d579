"""How long `ckpt doctor` takes to report its result, from the first start to the last exit."""

import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

CKPT = Path(sys.executable).with_name("ckpt")
RUNS = 7


def measure_launch(arguments: str, ranks: Iterable[int], world_size: int, status: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    job = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    start = time.perf_counter()
    processes = [
        subprocess.Popen(
            [CKPT, *arguments.split()],
            env={**os.environ, **job, "RANK": str(rank)},
            stdout=subprocess.DEVNULL,
        )
        for rank in ranks
    ]
    if (statuses := {process.wait() for process in processes}) != {status}:
        raise SystemExit(f"ckpt {arguments} exited with {statuses}, not with {status}")
    return time.perf_counter() - start


def main() -> None:
    doctor = "doctor --device cpu"
    for name, arguments, ranks, world_size, status in [
        ("a mismatch", f"{doctor} --world-size 8", [0], 16, 1),
        ("ranks 0, 1, 0, 1 of 4", doctor, [0, 1, 0, 1], 4, 1),
        ("rank 0 of 4 missing, 2 s timeout", f"{doctor} --timeout 2", [1, 2, 3], 4, 1),
        ("64 processes that only start", "--version", list(range(64)), 64, 0),
        ("64 healthy ranks", doctor, list(range(64)), 64, 0),
    ]:
        times = [measure_launch(arguments, ranks, world_size, status) for _ in range(RUNS)]
        print(f"{name:36} median {statistics.median(times):.3f} s, worst {max(times):.3f} s")


if __name__ == "__main__":
    main()
