"""Whatever interrupts a save, the old checkpoint or the new one loads whole."""

import contextlib
import errno
import fcntl
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from torch.distributed import FileStore

import endospore as es
from endospore.checkpoint.save_group import SaveGroup, install_save_group
from endospore.storage import syscalls
from tests.checkpoint.helpers import Child, assert_same, files_under, numbered, python, wait_for

OPERATIONS = ("open", "mkdir", "pwritev", "fsync", "replace", "unlink", "rmdir")


def interrupt(patch, number, fault, *, reads=True):
    """Have `fault` strike just before that storage operation. Returns the list of the operations made."""
    made = []

    def wrap(name, operation):
        def wrapped(*args, **kwargs):
            if reads or name != "open" or args[1] & (os.O_WRONLY | os.O_RDWR):
                made.append(name)
                if len(made) == number:
                    fault()
            return operation(*args, **kwargs)

        return wrapped

    for name in OPERATIONS:
        patch.setattr(os, name, wrap(name, getattr(os, name)))
    return made


def fail():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def killed_at(number, work):
    def child():  # a kill before a read leaves the same as one before the next change
        interrupt(pytest.MonkeyPatch(), number, lambda: os.kill(os.getpid(), signal.SIGKILL), reads=False)
        work()

    return Child(child).result() == "killed"


def load_whole(path, **options):
    state = es.load(path, **options)
    assert_same(state, numbered(state["n"], len(state["a"])))
    return state["n"]


def test_a_kill_at_each_storage_operation_leaves_the_old_or_the_new(path, key):
    seen = []
    for number in itertools.count(1):
        es.save(numbered(1), path, key=key)
        assert len(files_under(path.parent)) == (2 if path.is_dir() else 1), "the last kill's leftovers stay"
        if not killed_at(number, lambda: es.save(numbered(2), path, key=key)):
            break
        seen.append(load_whole(path, key=key))
    assert seen == sorted(seen) and set(seen) == {1, 2}


def test_an_error_at_each_storage_operation_is_raised_or_harmless(path):
    for number in itertools.count(1):
        es.save(numbered(1), path)
        with pytest.MonkeyPatch.context() as patch:
            made = interrupt(patch, number, fail)
            try:
                es.save(numbered(2), path)
                allowed = {2}
            except es.StorageError:
                allowed = {1, 2}
        assert load_whole(path) in allowed
        if len(made) < number:
            break
    assert number > 5


@pytest.mark.parametrize("step", [3, 1], ids=["onwards", "after a rollback"])
def test_a_kill_at_each_operation_of_a_series_leaves_a_step_to_resume_from(tmp_path, step):
    with es.Checkpoints(tmp_path / "start", keep=1) as checkpoints:
        checkpoints.save(numbered(2), 2)
    seen = []
    for number in itertools.count(1):
        run = shutil.copytree(tmp_path / "start", tmp_path / str(number))
        killed = killed_at(number, lambda run=run: es.Checkpoints(run, keep=1).save(numbered(step), step))
        with es.Checkpoints(run, keep=1) as checkpoints:
            seen.append(checkpoints.resume(state := numbered(0)).step)
            assert_same(state, numbered(seen[-1]))
            checkpoints.save(numbered(4), 4)
        assert [name.split("/")[0] for name in files_under(run)] == ["step-4"] * 2
        if not killed:
            break
    assert [found for found, _ in itertools.groupby(seen)] == [2, step]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_at_each_operation_of_one_rank_leaves_the_old_or_the_new_of_all(tmp_path, victim):
    def state(number, ranks):
        return {rank: numbered(number) for rank in ranks}

    def save(rank, number):
        def check():
            if (tmp_path / f"ended-{number}").exists():
                raise es.RecoveryError("the other rank has gone")

        install_save_group(SaveGroup(FileStore(str(tmp_path / f"store-{number}")), rank, [0, 1], check=check))
        with contextlib.suppress(es.RecoveryError):
            es.save(state(2, [rank]), tmp_path / "x")

    seen = []
    for number in itertools.count(1):
        es.save(state(1, [0, 1]), tmp_path / "x")
        assert len(files_under(tmp_path / "x")) == 2
        survivor = Child(save, 1 - victim, number)
        if killed := killed_at(number, lambda number=number: save(victim, number)):
            (tmp_path / f"ended-{number}").touch()
        survivor.result()
        seen.append((loaded := es.load(tmp_path / "x"))[0]["n"])
        assert_same(loaded, state(seen[-1], [0, 1]))
        if not killed:
            break
    assert seen == sorted(seen) and set(seen) == {1, 2}


def test_kills_at_random_moments_never_trouble_a_reader(path):
    def keep_saving():
        for number in itertools.count(2):
            es.save(numbered(number, 2_500_000), path)

    es.save(numbered(1), path)
    generator = random.Random(0)
    for _ in range(8):
        child = Child(keep_saving)
        try:
            deadline = time.monotonic() + generator.uniform(0.01, 0.15)
            while time.monotonic() < deadline:
                load_whole(path)
        finally:
            child.kill()
        load_whole(path)


def test_files_and_new_folders_are_synced_in_the_order_that_survives_a_power_cut(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def label(path):
        name = Path(path).name
        return "temporary" if name.endswith(".tmp") else "shard" if name.startswith("shard") else name

    monkeypatch.setattr(
        os, "fsync", lambda fd: events.append(label(Path(f"/dev/fd/{fd}").resolve())) or fsync(fd)
    )
    monkeypatch.setattr(
        os, "replace", lambda old, new: events.append(f"name {label(new)}") or replace(old, new)
    )
    es.save(numbered(1), tmp_path / "run/x")
    folders = [tmp_path.name, "run"]
    assert events == [*folders, "temporary", "name shard", "x", "temporary", "name endospore.json", "x"]


FILL_THE_DISK = """
import os, sys, numpy as np, endospore as es
for name in ("folder", "file.safetensors"):
    path = os.path.join(sys.argv[1], name)
    es.save({"x": np.ones(10)}, path)
    for save in (es.save, lambda *args: es.save_async(*args).result()):
        try:
            save({"x": np.zeros(1 << 20)}, path)
        except es.StorageError as error:
            print(error.__cause__.errno, es.load(path)["x"].sum())
print(sum(len(files) for _, _, files in os.walk(sys.argv[1])))
"""


def test_a_full_disk_keeps_the_old_checkpoint_and_leaves_nothing(tmp_path):
    mounting = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', tmp_path]
    if shutil.which("unshare") and subprocess.run([*mounting, "true"], capture_output=True).returncode == 0:
        command = [*mounting, sys.executable, "-c", FILL_THE_DISK, tmp_path]
        result, code = subprocess.run(command, capture_output=True, text=True), errno.ENOSPC
    else:
        limit = resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)
        result, code = (
            python(FILL_THE_DISK, tmp_path, preexec_fn=lambda: resource.setrlimit(*limit)),
            errno.EFBIG,
        )
    assert result.stdout == f"{code} 10.0\n" * 4 + "3\n", result.stderr


def test_two_processes_saving_to_one_path_do_not_destroy_each_other(path):
    def save_often(number):
        for _ in range(15):
            es.save(numbered(number, 200_000), path)

    children = [Child(save_often, number) for number in (1, 2)]
    wait_for(path.exists)
    assert [child.result() for child in children] == [None, None]
    assert load_whole(path) in (1, 2)


def test_a_save_outlives_another_that_sweeps_before_its_file_is_locked(tmp_path, monkeypatch):
    path, try_lock = tmp_path / "x.safetensors", syscalls.try_lock

    def overtaken(fd):
        monkeypatch.setattr(syscalls, "try_lock", try_lock)
        es.save(numbered(1), path)
        return try_lock(fd)

    monkeypatch.setattr(syscalls, "try_lock", overtaken)
    es.save(numbered(2), path)
    assert load_whole(path) == 2 and list(tmp_path.iterdir()) == [path]


def test_only_our_files_are_deleted_and_a_copy_is_a_checkpoint(tmp_path):
    (tmp_path / "x").mkdir()
    theirs = ["notes.txt", "shard-1.safetensors", ".other.tmp"]
    for name in theirs:
        (tmp_path / "x" / name).touch()
    for number in (1, 2):
        es.save(numbered(number), tmp_path / "x")
    assert set(theirs) < set(files_under(tmp_path / "x")) and len(files_under(tmp_path / "x")) == 5
    assert load_whole(shutil.copytree(tmp_path / "x", tmp_path / "copy")) == 2


@pytest.mark.parametrize("refused", [0, errno.EINVAL, errno.EACCES], ids=["direct", "refused", "SMB"])
def test_a_large_file_is_the_same_with_or_without_direct_io(tmp_path, monkeypatch, key, refused):
    def pwritev(fd, *args, write=os.pwritev):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(refused, "no direct I/O here")
        return write(fd, *args)

    monkeypatch.setattr("endospore.storage.local._DIRECT_BYTES", 1)
    if refused:
        monkeypatch.setattr(os, "pwritev", pwritev)
    es.save(LARGE_STATE, tmp_path / "x.safetensors", key=key)
    assert_same(es.load(tmp_path / "x.safetensors", key=key), LARGE_STATE)


LARGE_STATE = {str(size): np.arange(size, dtype=np.int32) for size in (3, 2_500_001, 0, 70_001, 1_200_000)}


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_a_large_archive_is_the_same_when_it_is_written_on_threads(tmp_path, monkeypatch, kind):
    def written(folder):
        es.save(LARGE_STATE, folder / "x", format=kind)
        return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    plain = written(tmp_path / "plain")
    monkeypatch.setattr("endospore.storage.local._DIRECT_BYTES", 1)
    assert written(tmp_path / "threads") == plain


def test_a_write_that_fails_on_a_thread_leaves_the_old_archive(tmp_path, monkeypatch):
    def pwritev(fd, buffers, offset, write=os.pwritev):
        if offset > 4 << 20:
            raise OSError(errno.ENOSPC, "the disk is full")
        return write(fd, buffers, offset)

    es.save({"old": 1}, tmp_path / "x.pt")
    monkeypatch.setattr("endospore.storage.local._DIRECT_BYTES", 1)
    monkeypatch.setattr(os, "pwritev", pwritev)
    with pytest.raises(es.CheckpointError, match="the disk is full"):
        es.save(LARGE_STATE, tmp_path / "x.pt")
    assert es.load(tmp_path / "x.pt") == {"old": 1} and len(list(tmp_path.iterdir())) == 1


def test_a_large_archive_is_finished_while_the_interpreter_exits(tmp_path):
    script = """
import sys, threading, numpy, endospore as es
from endospore.storage import local
local._DIRECT_BYTES = 1
def save():
    threading.main_thread().join()
    es.save({"x": numpy.arange(3_000_000)}, sys.argv[1])
threading.Thread(target=save).start()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "x.pt"], check=True, timeout=60)
    assert np.array_equal(es.load(tmp_path / "x.pt")["x"], np.arange(3_000_000))
