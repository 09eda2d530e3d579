"""Times saves and restores on a local MinIO server, directly and through a slow proxy.

Times are medians of the rounds, and extra memory is the maximum. CPU time is the client process's.
The proxy counts the requests. The server runs on the same CPUs, so it limits every client. Run it
through `make bench-s3`.
"""

import argparse
import gc
import http.client
import multiprocessing
import os
import shutil
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import torch
from bench import measure_extra_memory, sample_values
from latency_proxy import serve_connections
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from workloads import WORKLOADS, State, flatten_tensors

import libckpt

s3_support = import_module("support.s3")

RAW_REQUEST_BYTES = 16 << 20
RAW_CONTENDER = "bare requests"
Action = Callable[[State, str], object]
REQUEST_COUNT = multiprocessing.get_context("fork").Value("q", 0)


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    request_count: int
    extra_bytes: int


def save_with_dcp(make_writer: Callable[[str], Any], state: State, uri: str) -> None:
    dcp_save(flatten_tensors(state), storage_writer=make_writer(uri), no_dist=True)


def restore_with_dcp(make_reader: Callable[[str], Any], state: State, uri: str) -> None:
    dcp_load(flatten_tensors(state), storage_reader=make_reader(uri), no_dist=True)


def make_connector(class_name: str, uri: str) -> Any:
    config = import_module("s3torchconnector").S3ClientConfig(force_path_style=True)
    connector_class = getattr(import_module("s3torchconnector.dcp"), class_name)
    return connector_class("us-east-1", uri, s3client_config=config)


def make_fsspec(class_name: str, uri: str) -> Any:
    module = import_module("torch.distributed.checkpoint._fsspec_filesystem")
    return getattr(module, class_name)(uri, endpoint_url=os.environ["AWS_ENDPOINT_URL"])


def save_safetensors(state: State, uri: str) -> None:
    libckpt.save(flatten_tensors(state), f"{uri}.safetensors", format="safetensors")


def restore_with_streamer(state: State, uri: str) -> None:
    tensors = flatten_tensors(state)
    with import_module("runai_model_streamer").SafetensorsStreamer() as streamer:
        streamer.stream_file(f"{uri}.safetensors")
        for name, tensor in streamer.get_tensors():
            tensors[name].copy_(tensor)


def make_raw_transfer(operation: str, buffer: memoryview) -> Action:
    """Returns a transfer of `buffer` as 32 concurrent, presigned requests with no checksum."""
    client = s3_support.make_boto_client(os.environ["AWS_ENDPOINT_URL"])
    request_bytes = min(RAW_REQUEST_BYTES, len(buffer) // 32 + 1)
    urls = {
        offset: client.generate_presigned_url(operation, {"Bucket": "bench", "Key": str(offset)})
        for offset in range(0, len(buffer), request_bytes)
    }

    def send_request(offset: int) -> None:
        url = urlsplit(urls[offset])
        connection = http.client.HTTPConnection(url.netloc)
        data = buffer[offset : offset + request_bytes]
        is_upload = operation == "put_object"
        method, body = ("PUT", data) if is_upload else ("GET", None)
        connection.request(method, f"{url.path}?{url.query}", body)
        response = connection.getresponse()
        if response.status != 200 or not (is_upload or response.readinto(data) == len(data)):
            raise RuntimeError(f"{method} failed with status {response.status}")
        connection.close()

    def send_requests(state: State, uri: str) -> None:
        with ThreadPoolExecutor(32) as executor:
            list(executor.map(send_request, urls))

    return send_requests


def list_contenders(byte_count: int) -> dict[str, tuple[Action, Action]]:
    buffer = memoryview(torch.ones(byte_count, dtype=torch.uint8).numpy().data)
    return {
        "libckpt": (libckpt.save, libckpt.restore),
        "DCP, s3torchconnector": (
            partial(save_with_dcp, partial(make_connector, "S3StorageWriter")),
            partial(restore_with_dcp, partial(make_connector, "S3StorageReader")),
        ),
        "DCP, s3fs": (
            partial(save_with_dcp, partial(make_fsspec, "FsspecWriter")),
            partial(restore_with_dcp, partial(make_fsspec, "FsspecReader")),
        ),
        "Run:ai streamer (saved by libckpt)": (save_safetensors, restore_with_streamer),
        RAW_CONTENDER: (
            make_raw_transfer("put_object", buffer),
            make_raw_transfer("get_object", buffer),
        ),
    }


def measure_action(action: Callable[[], object]) -> Measurement:
    gc.collect()
    request_count = REQUEST_COUNT.value
    wall, cpu = time.perf_counter(), time.process_time()
    extra_bytes = measure_extra_memory(action)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return Measurement(wall, cpu, REQUEST_COUNT.value - request_count, extra_bytes)


def format_cells(rounds: list[Measurement]) -> str:
    seconds, cpu_seconds, request_counts, extra_bytes = zip(*rounds, strict=True)
    return (
        f"{statistics.median(seconds):.2f} s | {statistics.median(cpu_seconds):.2f} s | "
        f"{statistics.median_low(request_counts) or ''} | {max(extra_bytes) / 1e6:.0f} MB"
    )


def delete_objects(client: Any, server_directory: Path) -> None:
    """Also empties MinIO's trash, which would otherwise fill a directory in memory."""
    for entry in client.list_objects_v2(Bucket="bench").get("Contents", []):
        client.delete_object(Bucket="bench", Key=entry["Key"])
    for entry in (server_directory / "data/.minio.sys/tmp/.trash").glob("*"):
        shutil.rmtree(entry, ignore_errors=True)


def run_workload(state: State, clear_bucket: Callable[[], None], args: argparse.Namespace) -> None:
    tensors = list(flatten_tensors(state).values())
    contenders = list_contenders(sum(tensor.nbytes for tensor in tensors))
    expected_values = sample_values(state)
    print("| | Rounds | Save | CPU | Requests | Memory | Restore | CPU | Requests | Memory |")
    print(f"| --- |{' ---: |' * 9}")
    for name, (save, restore) in contenders.items():
        if any(map(name.startswith, args.skip)):
            continue
        saves: list[Measurement] = []
        restores: list[Measurement] = []
        deadline = time.monotonic() + args.seconds
        while len(saves) < args.rounds and time.monotonic() < deadline:
            uri = f"s3://bench/{time.time_ns()}"
            saves.append(measure_action(partial(save, state, uri)))
            if name != RAW_CONTENDER:
                for tensor in tensors:
                    tensor.zero_()
            restores.append(measure_action(partial(restore, state, uri)))
            if not all(map(torch.equal, expected_values, sample_values(state))):
                raise SystemExit(f"{name} restored wrong values")
            clear_bucket()
        cells = name, str(len(saves)), format_cells(saves), format_cells(restores)
        print(f"| {' | '.join(cells)} |", flush=True)


def count_request() -> None:
    with REQUEST_COUNT.get_lock():
        REQUEST_COUNT.value += 1


@contextmanager
def start_latency_proxy(server_url: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        process = multiprocessing.get_context("fork").Process(
            target=serve_connections,
            args=(listener, urlsplit(server_url).port, count_request),
            daemon=True,
        )
        process.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["large", "many"])
    parser.add_argument(
        "--routes", nargs="+", choices=["direct", "proxy"], default=["direct", "proxy"]
    )
    parser.add_argument("--skip", nargs="*", default=[], help="prefixes of contenders' names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=60, help="after which a contender starts no more rounds"
    )
    parser.add_argument("--dir", default="/dev/shm", help="where the server keeps its data")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with (
        tempfile.TemporaryDirectory(dir=args.dir) as directory,
        s3_support.start_minio(Path(directory)) as server_url,
        start_latency_proxy(server_url) as proxy_url,
    ):
        os.environ.update(s3_support.make_aws_environment(server_url))
        os.environ.update(AWS_REGION="us-east-1", RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        client = s3_support.make_boto_client(server_url)
        client.create_bucket(Bucket="bench")
        for workload in args.workloads:
            state = WORKLOADS[workload]()
            for route in args.routes:
                print(f"\n## {workload}, {route}\n")
                url = proxy_url if route == "proxy" else server_url
                os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = url
                run_workload(state, partial(delete_objects, client, Path(directory)), args)


if __name__ == "__main__":
    main()
