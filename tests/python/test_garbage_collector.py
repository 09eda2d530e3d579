"""libckpt calls do not change whether Python's garbage collector is enabled."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import libckpt


@pytest.mark.parametrize("enabled", [True, False])
def test_save_restore_and_load_preserve_gc_enabled_flag(path, enabled):
    state = {"weight": torch.ones(2)}
    (gc.enable if enabled else gc.disable)()
    try:
        libckpt.save(state, path)
        libckpt.restore(state, path)
        libckpt.load(path)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_fork_during_save_in_other_thread_leaves_gc_enabled(path):
    save_started, forked = threading.Event(), threading.Event()

    class BlockingStateful:
        def state_dict(self):
            save_started.set()
            forked.wait(60)
            return {}

        def load_state_dict(self, state):
            pass

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(libckpt.save, {"slow": BlockingStateful()}, path)
        assert save_started.wait(60)
        if (child_pid := os.fork()) == 0:
            os._exit(0 if gc.isenabled() else 1)
        forked.set()
        future.result()
    assert os.waitpid(child_pid, 0)[1] == 0
    assert gc.isenabled()
