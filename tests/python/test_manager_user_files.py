"""A seeded property test: any sequence of writes deletes only what it was asked to replace.

The test compares directory listings and never loads a step, because a read would change which
steps a Manager may delete.
"""

import os
import random
import re
import stat
from contextlib import suppress

import pytest
import torch
from support.steps import make_step_state

import libckpt

OUTPUT_NAMES = ["a", "b", "user", "model.pt", "model.safetensors", "data.h5", "a/inner.pt"]
USER_FILE_NAMES = ["notes.txt", "config.json", ".hidden", "part-1.txt", "data.h5", "tuned.pt", "b"]
QUARANTINE_SUFFIX = re.compile(r"(step-\d+)\.(rolled-back|other-files)(-\d+)?")


def list_files(root):
    """Maps each file below `root` to its contents and mode."""
    files = (path for path in root.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), get_mode(path)) for path in files}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


class Simulation:
    """Runs random operations, each of which returns the files that it was allowed to delete."""

    def __init__(self, root, seed, ckpt):
        self.root, self.run_directory = root, root / "run"
        self.generator, self.ckpt = random.Random(seed), ckpt
        self.output_files = {}  # The files of the checkpoint at each output path.
        self.step_files = {}
        self.read_part_files = set()  # Part file names are unique to one save.
        self.files = {}  # The listing before the current operation.
        self.saved_step_count = 0
        (root / "user").mkdir()
        self.run_directory.mkdir()
        self.create_manager()

    def create_user_file(self):
        directory = self.generator.choice(sorted(p for p in self.root.glob("**/") if p.is_dir()))
        path = directory / self.generator.choice(USER_FILE_NAMES)
        if not path.exists():
            path.write_text(f"user data {self.generator.random()}")
            path.chmod(self.generator.choice([0o600, 0o644, 0o755]))
        return set()

    def save(self):
        output = self.root / self.generator.choice(OUTPUT_NAMES)
        file_format = self.generator.choice(["ckpt", "ckpt", "torch", "safetensors", "dcp"])
        state = {"w": torch.full((8,), self.generator.random())}

        def write():
            with suppress(libckpt.InvalidError, libckpt.FileSystemError):
                libckpt.save(state, output, format=file_format)
                return True
            return False

        return self.write_output(output, write, is_forced=False)

    def convert(self):
        if not self.output_files:
            return set()
        source = self.generator.choice(sorted(self.output_files))
        output = self.generator.choice([source, *(self.root / name for name in OUTPUT_NAMES)])
        command, *options = self.generator.choice(
            [
                ["convert"],
                ["convert", "--to", "safetensors", "--max-shard-size", "1MB"],
                ["convert", "--to", "dcp"],
                ["remap", "--map", "cpu=cuda:0"],
            ]
        )
        is_forced = self.generator.random() < 0.7
        arguments = [command, source, output, *options, *["--force"] * is_forced]
        return self.write_output(output, lambda: self.ckpt(*arguments).returncode == 0, is_forced)

    def write_output(self, output, write, is_forced):
        was_directory = output.is_dir()
        if output.exists():
            output.chmod(self.generator.choice([0o700, 0o750] if was_directory else [0o600, 0o640]))
            self.files = list_files(self.root)
        mode = get_mode(output) if output.exists() else None
        if not write():
            return set()
        if mode is not None and output.is_dir() == was_directory:
            assert get_mode(output) == mode, output
        replaced_files = self.output_files.get(output, set()) | ({output} if is_forced else set())
        files = list_files(self.root)
        self.output_files[output] = {
            path
            for path in files
            if (path in replaced_files or self.files.get(path) != files[path])
            and path.is_relative_to(output)
        }
        return replaced_files

    def create_manager(self):
        self.keep = self.generator.randint(1, 2)
        self.manager = libckpt.Manager(self.run_directory, self.keep, reuse=True)
        self.owned_steps, self.rollback_step = set(), None
        return set()

    def restore_step(self):
        if self.step_files:
            self.rollback_step = self.generator.choice(sorted(self.step_files))
            self.manager.restore(make_step_state(0), self.rollback_step)
            self.read_part_files |= set(self.manager.path(self.rollback_step).glob("part-*-*"))
        return set()

    def save_step(self):
        # A read counts for every Manager of the process, for as long as that step is unchanged.
        for read_step, files in self.step_files.items():
            if files & self.read_part_files:
                self.owned_steps |= {step for step in self.step_files if step <= read_step}
        if self.rollback_step is not None:
            self.step_files = {s: f for s, f in self.step_files.items() if s <= self.rollback_step}
        step = max(self.step_files, default=0) + self.generator.randint(0, 2)
        is_collision = step in self.step_files and step not in self.owned_steps
        try:
            self.manager.save(step, make_step_state(step)).result()
        except libckpt.InvalidError:
            assert is_collision
            return set()
        assert not is_collision
        self.saved_step_count += 1
        self.rollback_step = None
        deleted_files = self.step_files.get(step, set())
        self.step_files[step] = set(self.manager.path(step).glob("*.libckpt"))
        self.owned_steps = self.owned_steps & set(self.step_files) | {step}
        for old_step in sorted(self.owned_steps)[: -self.keep]:
            deleted_files |= self.step_files.pop(old_step)
        assert self.manager.steps() == sorted(self.step_files)
        return deleted_files

    def run_and_check(self, operation):
        self.files = list_files(self.root)
        deletable_files = operation()
        remaining_files = {
            (QUARANTINE_SUFFIX.sub(r"\1", str(path)), *attributes)
            for path, attributes in list_files(self.root).items()
        }
        for path, attributes in self.files.items():
            if path not in deletable_files:
                key = QUARANTINE_SUFFIX.sub(r"\1", str(path)), *attributes
                assert key in remaining_files, f"{operation.__name__} changed {path}"


@pytest.fixture
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.mark.usefixtures("default_umask")
@pytest.mark.parametrize("seed", range(10))
def test_random_operations_delete_only_requested_files_and_keep_modes(tmp_path, ckpt, seed):
    simulation = Simulation(tmp_path, seed, ckpt)
    weights = {
        simulation.create_user_file: 4,
        simulation.save: 4,
        simulation.convert: 3,
        simulation.save_step: 5,
        simulation.restore_step: 1,
        simulation.create_manager: 1,
    }
    for operation in simulation.generator.choices(list(weights), list(weights.values()), k=60):
        simulation.run_and_check(operation)
    assert simulation.output_files
    assert simulation.saved_step_count > 0
