"""Times the export of an FSDP2 model to a Hugging Face directory, beside a gather on rank 0.

The methods are interleaved within each round, and each result is the median of the rounds. Every
time includes making the files durable. The memory is the largest increase of a rank's peak RSS.
"""

import argparse
import ctypes
import os
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import spawn

import libckpt


def export_in_parallel(model: Any, directory: Path) -> None:
    if dist.get_rank() == 0:
        model.config.save_pretrained(directory)
    libckpt.save(model, directory, format="safetensors", drop_tied=True)


def gather_and_save(model: Any, directory: Path) -> None:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state_dict = get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        model.save_pretrained(directory, state_dict=state_dict)
        for path in directory.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def get_peak_rss_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def run_rank(rank: int, arguments: argparse.Namespace, root: Path) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=arguments.ranks)
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=arguments.layers
    )
    with torch.device("meta"):
        model: Any = transformers.LlamaForCausalLM(config)
    mesh = init_device_mesh("cpu", (arguments.ranks,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().uniform_()

    results = defaultdict(list)
    for _ in range(arguments.rounds):
        for method in (gather_and_save, export_in_parallel):
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak RSS.
            baseline_bytes = get_peak_rss_bytes()
            dist.barrier()
            start = time.perf_counter()
            method(model, root / "output")
            dist.barrier()
            seconds = time.perf_counter() - start
            extra_bytes = torch.tensor(get_peak_rss_bytes() - baseline_bytes)
            dist.all_reduce(extra_bytes, dist.ReduceOp.MAX)
            results[method.__name__].append((seconds, int(extra_bytes)))
            if rank == 0:
                shutil.rmtree(root / "output")
    if rank == 0:
        print(f"{4 * model.num_parameters() / 1e9:.2f} GB on {arguments.ranks} ranks")
        for name, samples in results.items():
            times, sizes = zip(*samples, strict=True)
            print(
                f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}), "
                f"{max(sizes) / 1e6:.0f} MB"
            )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--directory", default=".", help="Where the temporary output is written")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as root:
        spawn(run_rank, (arguments, Path(root).resolve()), arguments.ranks)


if __name__ == "__main__":
    main()
