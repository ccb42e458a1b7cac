"""Other systems than the one that runs the tests: macOS, Windows, NFS, Lustre and SMB, by their habits."""

import errno
import fcntl
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import endospore as es
from endospore.checkpoint import pending
from endospore.storage.locate import locate
from endospore.storage.staging import staged
from endospore.tensors import tensor_source
from endospore.tensors.dtypes import DTYPES
from tests.checkpoint.helpers import Child, assert_same, files_under, numbered, python

ELSEWHERE = """
    import builtins, errno, fcntl, mmap, os, pathlib, socket, sys, types
    # What chooses its own ways by the platform as it is imported must still see Linux.
    import cryptography.hazmat.primitives.ciphers.aead, ctypes, cyclopts, logging, ml_dtypes, msgspec, shutil
    import numpy as np, threading, zipfile

    system, flock, full_syncs = sys.argv[1], fcntl.flock, []

    def remove(module, *beginnings):
        for name in [name for name in dir(module) if name.startswith(beginnings)]:
            delattr(module, name)

    remove(os, "O_DIRECT", "O_TMPFILE", "O_PATH", "sched_", "posix_f", "memfd", "pidfd", "fdatasync")
    remove(mmap, "MADV_", "MAP_POPULATE")
    remove(socket, "SO_PEERCRED")
    ctypes.CDLL = None
    if system == "darwin":
        fcntl.F_FULLFSYNC, fcntl.fcntl, os.fsync = 51, lambda fd, command: full_syncs.append(command), None
    else:
        remove(os, "pread", "pwrite", "readv", "writev", "fork", "register_at", "O_NONBLOCK", "O_NOFOLLOW")
        remove(mmap, "MAP_", "PROT_")
        remove(socket, "AF_UNIX")
        locking = lambda fd, *_: flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        msvcrt = types.SimpleNamespace(locking=locking, LK_NBLCK=2)
        sys.modules.update(fcntl=None, resource=None, msvcrt=msvcrt)

        def refuse(name, when):
            call = getattr(os, name)

            def strict(*args, **options):
                if not options and when(*args):
                    raise PermissionError(errno.EACCES, "Access is denied")
                return call(*args, **options)

            setattr(os, name, strict)

        def in_use(*paths):
            held = [os.path.realpath(f"/dev/fd/{fd}") for fd in os.listdir("/dev/fd")]
            return any(f"{file}/".startswith(f"{os.path.abspath(path)}/") for file in held for path in paths)

        for name in ("replace", "rename", "unlink"):
            refuse(name, in_use)
        refuse("open", lambda path, *_: os.path.isdir(path))
        shutil._use_fd_functions = False
    sys.platform = system

    import endospore as es
    from endospore.cli import main

    state = {"large": np.arange(1_200_000), "empty": np.ones(0), "small": np.ones(2)}
    for format in "folder safetensors mindspore mindspore-unified huggingface torch dcp".split():
        for _ in range(2):
            es.save_async(state, format, format=format).result()
        assert main(["convert", format, "copy"]) == main(["diff", "folder", "copy"]) == 0
        assert main(["verify", format]) == main(["inspect", format]) == 0
    with es.Checkpoints("run", keep=1, key=bytes(16)) as run:
        run.save(state, 1), run.save(state, 2)
        try:
            es.Checkpoints("run").lock()
        except es.LockedError:
            assert run.resume(state).step == 2
            print("locked", os.listdir("run").count("step-1"), set(full_syncs))
    assert not list(pathlib.Path().rglob(".endospore*")) and "torch" not in sys.modules
"""


@pytest.mark.parametrize(("system", "syncs"), [("darwin", "{51}"), ("win32", "set()")])
def test_the_tools_work_without_what_only_linux_has(tmp_path, system, syncs):
    result = python(ELSEWHERE, system, cwd=tmp_path)
    assert result.returncode == 0 and result.stdout.endswith(f"locked 0 {syncs}\n"), result.stderr


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_name_that_nfs_remembers_as_absent_is_found(path, monkeypatch):
    es.save(numbered(1), path)
    absent = {path}

    def remembering(call):
        def cached(name, *args, **options):
            if Path(name) in absent:
                raise FileNotFoundError(errno.ENOENT, "remembered")
            if call is opening and Path(name) == path.parent:
                absent.clear()
            return call(name, *args, **options)

        return cached

    opening = os.open
    for name in ("open", "stat", "listdir"):
        monkeypatch.setattr(os, name, remembering(getattr(os, name)))
    assert_same(es.load(path), numbered(1))


def test_a_lock_file_that_another_machine_deletes_is_made_again(tmp_path, monkeypatch):
    def stale(*_):
        monkeypatch.undo()
        (tmp_path / ".endospore.lock").unlink()
        failing(errno.ESTALE)()

    monkeypatch.setattr(fcntl, "flock", stale)
    with es.Checkpoints(tmp_path) as first:
        first.lock()
        with pytest.raises(es.LockedError):
            es.Checkpoints(tmp_path).lock()


def test_without_locks_no_writer_is_taken_for_dead(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    with staged(locate(tmp_path / "slow"), last="file") as stage, (stage / "file").create():
        stage.tidy()
        es.save(numbered(1), tmp_path / "quick", format="huggingface")
    assert files_under(tmp_path) == ["quick/model.safetensors", "slow/file"]


def test_a_forked_child_inherits_no_staged_state(path):
    es.save_async({"x": np.ones(1000)}, path).result()
    buffer = pending._background.buffer
    assert buffer[:8000].any() and not Child(lambda: buffer[:8000].any()).result()


def test_a_child_forked_while_a_thread_plans_a_save_can_plan_one(monkeypatch):
    entered, leave = threading.Event(), threading.Event()

    def place():
        return tensor_source.TensorInfo(DTYPES["int8"], (), ()).local

    monkeypatch.setattr(tensor_source, "pack_grid", lambda *_: entered.set() or leave.wait(30))
    (thread := threading.Thread(target=place)).start()
    entered.wait(30)
    monkeypatch.undo()
    child = Child(place)
    leave.set()
    thread.join()
    assert child.result(20) == ((), [])


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    es.save(numbered(1), "~/x.safetensors")
    es.save(numbered(1), "~x.safetensors")
    assert files_under(tmp_path) == ["home/x.safetensors", "~x.safetensors"]
