"""TreeTransaction on a real file system. crash_consistency_test.cc interrupts it."""

import os
import stat
from pathlib import Path

import pytest

import libckpt
from libckpt._core import storage


def write_tree(path, contents, old_names=()):
    transaction = storage.begin_tree_transaction(str(path))
    try:
        for name, text in contents.items():
            file = Path(transaction.get_output_path(), name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        transaction.commit(list(old_names), "index")
    finally:
        transaction.close()


def read_tree(path):
    files = filter(Path.is_file, path.rglob("*"))
    return {str(file.relative_to(path)): file.read_text() for file in files}


def test_overwrite_keeps_user_files_and_modes(path):
    write_tree(path, {"index": "1", "state/old": "1", "state/notes": "user", "logs/a": "user"})
    path.chmod(0o750)
    (path / "index").chmod(0o600)
    write_tree(path, {"index": "2", "state/new": "2"}, ["index", "state/old"])
    expected = {"index": "2", "state/new": "2", "state/notes": "user", "logs/a": "user"}
    assert read_tree(path) == expected
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path / "index")] == [0o750, 0o600]
    assert os.listdir(path.parent) == [path.name]


def test_overwrite_and_removal_do_not_follow_symbolic_links(path, tmp_path):
    other = tmp_path / "other"
    write_tree(other, {"index": "other"})
    write_tree(path, {"index": "1"})
    for link in (path / "state", path / "link", tmp_path / "link"):
        link.symlink_to(other)
    (path / "dangling").symlink_to("missing")
    (path / "empty").mkdir()
    write_tree(path, {"index": "2", "state/index": "2"}, ["index", "state/index"])
    for removed in (path, tmp_path / "link"):
        storage.remove_tree(str(removed), ["index"])
    assert read_tree(tmp_path) == {"other/index": "other"}
    assert os.listdir(tmp_path) == ["other"]


def test_write_protected_tree_is_neither_replaced_nor_removed(path):
    write_tree(path, {"index": "1", "state/data": "1"})
    (path / "state").chmod(0o555)
    with pytest.raises(libckpt.FileSystemError, match="write-protected"):
        write_tree(path, {"index": "2"}, ["index", "state/data"])
    with pytest.raises(libckpt.FileSystemError, match="write-protected"):
        storage.remove_tree(str(path), ["index"])
    assert read_tree(path.parent) == {"checkpoint/index": "1", "checkpoint/state/data": "1"}


def test_active_transaction_excludes_writers_and_recovery(path):
    transaction = storage.begin_tree_transaction(str(path))
    with pytest.raises(libckpt.BusyError):
        write_tree(path, {"index": "2"})
    assert storage.recover_trees(str(path.parent)) == []
    assert Path(transaction.get_output_path()).parent.exists()
    transaction.close()
    assert os.listdir(path.parent) == []


def create_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def interrupt_before_final_rename(path):
    """Creates what a writer leaves if it is killed while the directory is hidden."""
    pending = path.with_name(f".libckpt-tree-{1:016x}-{path.name}")
    create_files(pending, {".libckpt-moving": "index\0", "old/index": "2", "old/notes": "user"})


def test_recovery_replaces_directories_that_a_restart_created(path):
    interrupt_before_final_rename(path)
    (path / "logs/rank-0").mkdir(parents=True)
    assert storage.recover_trees(str(path.parent)) == []
    assert read_tree(path) == {"index": "2", "notes": "user"}
    assert (path / "logs/rank-0").is_dir()
    assert os.listdir(path.parent) == [path.name]


def test_recovery_reports_files_that_another_program_created(path):
    interrupt_before_final_rename(path)
    create_files(path, {"index": "other"})
    (message,) = storage.recover_trees(str(path.parent))
    assert f"{path}-2" in message
    assert read_tree(path) == {"index": "other"}
    assert read_tree(Path(f"{path}-2")) == {"index": "2", "notes": "user"}


def test_commit_interrupted_on_a_mount_point_is_completed_elsewhere(path):
    create_files(path, {"data": "1"})
    pending_files = {".libckpt-moving": "index\0index\0data\0", "new/index": "2", "new/data": "2"}
    create_files(path / f".libckpt-tree-{1:016x}", pending_files)
    assert storage.recover_trees(str(path)) == []
    assert read_tree(path) == {"index": "2", "data": "2"}


def test_new_names_and_subdirectories_stay_private(path):
    write_tree(path, {"index": "1", "state/part-1": "1"})
    (path / "state/part-1").chmod(0o600)
    (path / "state").chmod(0o700)
    write_tree(path, {"index": "2", "state/part-2": "2"}, ["index", "state/part-1"])
    modes = [stat.S_IMODE((path / name).stat().st_mode) for name in ("state", "state/part-2")]
    assert modes == [0o700, 0o600]


def test_tree_with_write_protected_index_is_neither_replaced_nor_removed(path):
    write_tree(path, {"index": "1"})
    (path / "index").chmod(0o444)
    with pytest.raises(libckpt.FileSystemError, match="write-protected"):
        write_tree(path, {"index": "2"}, ["index"])
    with pytest.raises(libckpt.FileSystemError, match="write-protected"):
        storage.remove_tree(str(path), ["index"])
    assert read_tree(path.parent) == {"checkpoint/index": "1"}
