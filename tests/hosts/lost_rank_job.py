"""Three ranks on two hosts. The last rank, alone on its host, is lost during the last save."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import libckpt

directory, signal_number = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()


class SignallingStore:
    """Signals this process after it has written its part file and before it reports that."""

    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        if name == "set" and list(directory.glob(f"shared/.*/**/part-*{rank}.libckpt")):
            (directory / "lost").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal_number)
        return getattr(self._store, name)


def try_save(path, step, timeout):
    shard = libckpt.Shard(torch.full([1000], step), [3000], [1000 * rank])
    start = time.monotonic()
    try:
        libckpt.save({"w": shard, "step": step}, path, timeout=timeout)
    except libckpt.Error as error:
        return {"type": type(error).__name__, "text": str(error), "after": time.monotonic() - start}
    return None


results = {
    "local": try_save(directory / "local/run", 1, 60),
    "good": try_save(directory / "shared", 1, 60),
}
state = {"w": torch.zeros(3000, dtype=torch.int64)}
libckpt.restore(state, directory / "shared", share_reads=True)
results["restored"] = int(state["w"].sum())
if rank == 2:
    store = SignallingStore(dist.distributed_c10d._get_process_group_store(dist.group.WORLD))
    dist.distributed_c10d._get_process_group_store = lambda group: store
results["lost"] = try_save(directory / "shared", 2, 3)
(directory / f"result-{rank}").write_text(json.dumps(results))
os._exit(0)  # Shutting the group down would wait for the lost rank.
