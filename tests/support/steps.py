"""Helpers for tests of the Manager."""

import os

import torch

import libckpt


def make_step_state(step):
    return {"w": torch.arange(64.0) + step, "step": step}


def save_steps(path, steps, resume=False, **options):
    """Saves `steps` with a new Manager, and returns that Manager after closing it."""
    with libckpt.Manager(path, **options) as manager:
        if resume:
            manager.restore_latest(make_step_state(0))
        for step in steps:
            manager.save(step, make_step_state(step))
    return manager


def list_names(directory):
    return sorted(os.listdir(directory))
