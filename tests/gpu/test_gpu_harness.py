"""The GPU launcher detects failed ranks and CUDA contexts, which the other tests rely on."""

import ctypes

import pytest
import torch
from support.gpus import (
    get_active_contexts,
    get_gpu,
    get_gpu_count,
    get_opened_gpus,
    get_rank,
    is_cuda_initialized,
)


def fail_on_rank_1():
    assert get_rank() != 1, "injected failure"


def trigger_segfault():
    ctypes.string_at(0)


def test_job_failure_on_one_rank_fails_test(run_job):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1: exit code 1.*injected failure"):
        run_job(fail_on_rank_1, world_size=2)


def test_job_crash_fails_test(run_job):
    with pytest.raises(pytest.fail.Exception, match="exit code -11"):
        run_job(trigger_segfault)


@pytest.mark.gpu_job
def test_job_contexts_are_recorded():
    assert not is_cuda_initialized()
    assert get_opened_gpus() == get_active_contexts() == set()
    last_index = get_gpu_count() - 1
    torch.ones(1).to(get_gpu(last_index))
    assert is_cuda_initialized()
    assert get_opened_gpus() == get_active_contexts() == {last_index}
