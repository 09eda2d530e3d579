"""Times sharded saves and restores beside DCP, and counts the bytes read from disk."""

import argparse
import re
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import page_cache
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.multiprocessing.spawn import spawn
from workloads import MODELS

import libckpt

Action = Callable[[dict[str, Any], Path], object]
Measurements = dict[str, list[tuple[float, int]]]

PLACEMENTS = {"rows": Shard(0), "columns": Shard(-1), "replicas": Replicate()}
SAVES: dict[str, Action] = {
    "libckpt": libckpt.save,
    "DCP": lambda state, path: dcp_save(state, storage_writer=FileSystemWriter(path)),
}
RESTORES: dict[str, Action] = {
    "libckpt": libckpt.restore,
    "DCP": lambda state, path: dcp_load(state, checkpoint_id=path),
    "libckpt, share_reads=True": partial(libckpt.restore, share_reads=True),
}


def get_shapes() -> dict[str, torch.Size]:
    """Returns the shapes of a model's parameters and of their two Adam state tensors."""
    with torch.device("meta"):
        model = MODELS["large"]()
    return {f"{name}.{copy}": p.shape for name, p in model.named_parameters() for copy in range(3)}


def make_state(placement: str) -> dict[str, Any]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    return {
        name: distribute_tensor(
            torch.rand(shape), mesh, [PLACEMENTS[placement]], src_data_rank=None
        )
        for name, shape in get_shapes().items()
    }


def get_disk_read_bytes() -> int:
    return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def measure(action: Callable[[], object]) -> tuple[float, int]:
    """Returns the seconds until all ranks finish, and the total bytes that they read from disk."""
    dist.barrier()
    start, before = time.perf_counter(), get_disk_read_bytes()
    action()
    dist.all_reduce(read := torch.tensor([get_disk_read_bytes() - before]))
    return time.perf_counter() - start, int(read)


def print_report(label: str, measurements: Measurements) -> None:
    size = 4 * sum(shape.numel() for shape in get_shapes().values())
    seconds = {name: statistics.median(t for t, _ in runs) for name, runs in measurements.items()}
    for name, runs in measurements.items() if dist.get_rank() == 0 else ():
        speed, read = seconds["DCP"] / seconds[name], max(read for _, read in runs) / size
        cells = f"{seconds[name] * 1e3:5.0f} ms | {speed:4.1f}x | {read:4.2f}x"
        print(f"| {label:24} | {name:26} | {cells} |", flush=True)


def save_all(directory: Path, rounds: int) -> None:
    state = make_state("rows")
    measurements: Measurements = defaultdict(list)
    for _ in range(rounds):
        for name, save in SAVES.items():
            if dist.get_rank() == 0:
                page_cache.discard(directory / name)
            measurements[name].append(measure(partial(save, state, directory / name)))
    print_report("save by rows", measurements)


def restore_all(placements: list[str], directory: Path, rounds: int) -> None:
    for placement in placements:
        expected, state = make_state(placement), make_state(placement)
        for phase, prepare in (("cold", page_cache.evict), ("warm", page_cache.warm)):
            measurements: Measurements = defaultdict(list)
            for _ in range(rounds):
                for name, restore in RESTORES.items():
                    path = directory / name.partition(",")[0]
                    for tensor in state.values():
                        tensor.to_local().zero_()
                    if dist.get_rank() == 0:
                        prepare(path)
                    measurements[name].append(measure(partial(restore, state, path)))
                    if not all(
                        state[k].to_local().equal(v.to_local()) for k, v in expected.items()
                    ):
                        raise SystemExit(f"{name} restored wrong values")
            print_report(f"{phase} restore, {placement}", measurements)


def run_rank(rank: int, ranks: int, work: Any, directory: Path, rounds: int) -> None:
    warnings.filterwarnings("ignore", module="torch.distributed")
    torch.set_num_threads(1)  # As torchrun does.
    dist.init_process_group(
        "gloo", f"file://{directory}/store-{work is save_all}", rank=rank, world_size=ranks
    )
    work(directory, rounds)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs=2, default=[4, 2], metavar=("SAVE", "RESTORE"))
    parser.add_argument("--placements", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
    parser.add_argument("--dir", type=Path, default="runs", help="on the disk to measure")
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)
    print("| Operation | Library | Time | Speed / DCP's | Read from disk / size |")
    print("| --- | --- | ---: | ---: | ---: |", flush=True)
    with tempfile.TemporaryDirectory(dir=args.dir.resolve()) as temporary_directory:
        works = save_all, partial(restore_all, args.placements)
        for ranks, work in zip(args.ranks, works, strict=True):
            spawn(run_rank, (ranks, work, Path(temporary_directory), args.rounds), nprocs=ranks)


if __name__ == "__main__":
    main()
