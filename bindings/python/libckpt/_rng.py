"""The process's random number generators."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from libckpt import _core
from libckpt._errors import DeviceError, MismatchError
from libckpt._session import logger

_KEYS = ("python", "numpy", "torch", "cuda")


def get_current_gpus() -> list[int]:
    """Returns the thread's current GPU as a list of at most one. Does not initialize CUDA."""
    gpu = _core.get_current_device() if torch.cuda.is_initialized() else -1
    return [gpu] if gpu >= 0 else []


class RNG:
    """Represents the global generators of Python, NumPy, PyTorch and this rank's GPU.

    Add one to the state. Each rank restores the states that it saved. After a change of world size,
    new ranks keep their current states, and list the entry under `Report.skipped`.
    """

    def state_dict(self, gpus: Sequence[int] = ()) -> dict[str, Any]:
        """Returns the generators' states. `gpus` defaults to the thread's current GPU."""
        cuda = []
        for gpu in gpus or get_current_gpus():
            with torch.cuda.device(gpu):  # Avoids creating a context on GPU 0.
                cuda.append(torch.cuda.get_rng_state(gpu))
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "cuda": cuda,
        }

    def load_state_dict(self, state: dict[str, Any], gpus: Sequence[int] = ()) -> None:
        """Sets the generators. GPU states go to `gpus` in order, or else to the local GPU.

        Accepts the keys of Lightning and Transformers too. A generator without a key is unchanged.
        """
        state = validate_generator_states(state)
        if "python" in state:
            random.setstate(state["python"])
        if "numpy" in state:
            np.random.set_state(state["numpy"])
        if "torch" in state:
            torch.set_rng_state(state["torch"])
        cuda = state.get("cuda")
        if states := [cuda] if isinstance(cuda, torch.Tensor) else cuda:
            _set_gpu_states(states, gpus or _get_local_gpus())

    def __repr__(self) -> str:
        return "RNG()"


def validate_generator_states(saved: Any) -> dict[str, Any]:
    """Returns `saved` under libckpt's keys. Raises MismatchError if `RNG` would reject it."""
    if not isinstance(saved, dict):
        raise MismatchError(
            f"RNG() needs a dict of states, but a {type(saved).__name__} was saved."
        )
    state = {_core.normalize_generator_key(str(key)): value for key, value in saved.items()}
    if unknown := state.keys() - _KEYS:
        raise MismatchError(
            f"RNG() has no generator called {sorted(unknown)}, only {list(_KEYS)}. "
            "Load that entry as a dict, and set the generators yourself."
        )
    setters: dict[str, Any] = {
        "python": random.Random(0).setstate,
        "torch": torch.Generator().set_state,
    }
    for key in state.keys() & setters.keys():
        try:
            setters[key](state[key])
        except (TypeError, ValueError, RuntimeError) as error:
            raise MismatchError(
                f"RNG() cannot use the saved state of the generator {key!r}: {error}. Exclude it."
            ) from error
    return state


def _set_gpu_states(states: Sequence[torch.Tensor], gpus: Sequence[int]) -> None:
    for gpu, index in zip(gpus, _core.select_generator_states(len(states), gpus), strict=False):
        with torch.cuda.device(gpu):  # Initializes CUDA, which runs queued seeds first.
            torch.cuda.set_rng_state(states[index], gpu)


def _get_local_gpus() -> list[int]:
    if not torch.cuda.is_available():
        return []
    try:
        return [_core.get_local_gpu()]
    except DeviceError as error:
        logger.warning("the GPU's random state was not restored: %s", error)
        return []
