"""The files of the directories that upstream's Trainer and Accelerator write.

Each check raises DamagedError if a file that upstream writes is missing.
"""

import json
import re
from collections.abc import Collection

from libckpt._core import storage
from libckpt._errors import DamagedError
from libckpt._integration import files

TRAINER_STATE_NAME = "trainer_state.json"
# Trainer writes this file into a just-in-time checkpoint until it is complete.
INCOMPLETE_MARKER = "checkpoint-is-incomplete.txt"
STATE_FILE = re.compile(
    r"(model|adapter_model|pytorch_model|optimizer|scheduler|scaler|sampler|dl_state_dict"
    r"|rng_state|random_states|custom_checkpoint)(_fsdp)?(_\d+|-\d+-of-\d+)?"
    r"(\.(safetensors|bin|pt|pth|pkl)(\.index\.json)?|/(\.metadata|[^/]*\.distcp))"
)

_ACCELERATOR_RNG_NAME = "random_states_0.pkl"
_ACCELERATOR_STATE_FILE = re.compile(
    r"model(_\d+)?\.safetensors|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|(pytorch_model|optimizer|scheduler|sampler|dl_state_dict)(_fsdp)?(_\d+)?"
    r"(\.bin|/(\.metadata|[^/]*\.distcp))"
)


def select_trainer_files(names: Collection[str]) -> list[str]:
    """Returns those of `names` that belong to an upstream Trainer's checkpoint."""
    markers = (TRAINER_STATE_NAME, INCOMPLETE_MARKER)
    return [name for name in names if name in markers or STATE_FILE.fullmatch(name)]


def select_accelerator_files(names: Collection[str]) -> list[str]:
    """Returns those of `names` that belong to an upstream Accelerator's checkpoint.

    Weight files without any other state are not a checkpoint: `save_pretrained` uses their names.
    """
    state_names = list(filter(_ACCELERATOR_STATE_FILE.fullmatch, names))
    has_state = any(name.startswith(("optimizer", "random_states")) for name in state_names)
    return state_names if has_state else []


def is_overwritten_by_upstream(path: str, listed_names: Collection[str]) -> bool:
    """Whether upstream has saved into `path` after libckpt, whose files are `listed_names`.

    Upstream writes its RNG file after the other state, and a save by libckpt deletes that file.
    """

    def is_unlisted_file(name: str) -> bool:
        return name not in listed_names and storage.get_file_size(f"{path}/{name}") is not None

    if TRAINER_STATE_NAME not in listed_names:
        return is_unlisted_file(_ACCELERATOR_RNG_NAME)
    rng_names = ("rng_state.pth", "rng_state_0.pth")
    return is_unlisted_file("scheduler.pt") and any(map(is_unlisted_file, rng_names))


def check_trainer_directory(path: str) -> None:
    """Trainer writes the weights, the optimizer, the scheduler, the RNG and the state in order."""
    names = files.list_names(path)
    try:
        json.loads(storage.read_file(f"{path}/{TRAINER_STATE_NAME}"))
    except ValueError:
        raise DamagedError(f"{TRAINER_STATE_NAME} is not valid JSON.") from None
    if not any("model" in name or storage.is_directory(f"{path}/{name}") for name in names):
        raise DamagedError("it has no weights.")
    prefixes = ("optimizer", "scheduler", "rng_state")
    absent = [prefix for prefix in prefixes if not any(name.startswith(prefix) for name in names)]
    # All are absent with save_only_model, and DeepSpeed has its own optimizer files.
    if 0 < len(absent) < len(prefixes) and "latest" not in names:
        raise DamagedError(f"it has no {absent[0]} file.")


def check_accelerator_directory(path: str) -> None:
    if _ACCELERATOR_RNG_NAME not in files.list_names(path):
        raise DamagedError(f"it has no {_ACCELERATOR_RNG_NAME}, which Accelerate writes last.")
