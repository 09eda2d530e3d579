"""A process that exits while a background save is running."""

import signal
import subprocess
import sys
import textwrap

import pytest

import libckpt

PRELUDE = """
import atexit, multiprocessing, os, sys, time, torch, torch.distributed as dist, libckpt
path = sys.argv[1]
def save():
    libckpt.save_async({"t": torch.ones(1 << 24)}, path)
def run_workers(method, target, count=1):
    context = multiprocessing.get_context(method)
    workers = [context.Process(target=target, name=str(i)) for i in range(count)]
    for worker in workers: worker.start()
    for worker in workers: worker.join()
    sys.exit(max(abs(worker.exitcode) for worker in workers))
def save_and_destroy_group():
    rank = int(multiprocessing.current_process().name)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
        ports.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", ports.get(), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    del store
    time.sleep(0.3 * rank)
    save()
    dist.destroy_process_group()
ports = multiprocessing.SimpleQueue()
"""

MAIN_BLOCKS = {
    "main": "save()",
    "exit handler": "atexit.register(save)",
    "forked worker": "run_workers('fork', save)",
    "spawned worker": "run_workers('spawn', save)",
    "destroyed group": "run_workers('fork', save_and_destroy_group, 2)",
}


def start_script(tmp_path, main_block, path):
    script = tmp_path / "script.py"
    script.write_text(
        PRELUDE + "if __name__ == '__main__':\n" + textwrap.indent(main_block, "    ")
    )
    command = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, script, path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("main_block", MAIN_BLOCKS)
def test_process_exit_waits_for_background_save(tmp_path, path, main_block):
    process = start_script(tmp_path, MAIN_BLOCKS[main_block], path)
    stderr_text = process.communicate(timeout=60)[1]
    assert process.returncode == 0, stderr_text
    assert libckpt.load(path)["t"].sum() == 1 << 24


@pytest.mark.parametrize("main_block", ["main", "forked worker", "spawned worker"])
def test_process_exit_with_unreported_error_has_status_1(tmp_path, main_block):
    process = start_script(tmp_path, MAIN_BLOCKS[main_block], tmp_path)
    stderr_text = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert '"script.py"' in stderr_text


def test_sigint_at_exit_cancels_wait_for_missing_rank(tmp_path, path):
    main_block = textwrap.dedent("""
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
        save()
        print(flush=True)
    """)
    process = start_script(tmp_path, main_block, path)
    process.stdout.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    process.send_signal(signal.SIGINT)
    stderr_text = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert "interrupted" in stderr_text
    assert not path.exists()
