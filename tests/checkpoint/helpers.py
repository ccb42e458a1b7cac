"""Small states, exact comparison, and real processes for the checkpoint tests."""

import dataclasses
import enum
import gc
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

KEY = bytes(range(32))


class Mode(enum.Enum):
    MIN = "min"
    MAX = "max"


@dataclasses.dataclass
class Config:
    depth: int
    root: Path
    mode: Mode


def composite_tensors(seed=0):
    """Another seed gives the same shapes, with other values and other places that are not zero."""
    dense = (torch.arange(24.0).reshape(4, 6) * (seed + 1) % (5 + seed)).relu()
    dense[seed] = 0
    scales, points = torch.tensor([0.1, 0.2, 0.3, 0.4]).double() + seed, torch.arange(4)
    return {
        "coo": dense.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[1, 1, seed]], dense[:3], (4, 6), check_invariants=True),
        "csr": dense.to_sparse_csr(),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "qint8": torch.quantize_per_tensor(dense, 0.1 + seed, 3, torch.qint8),
        "qint32": torch.quantize_per_tensor(dense, 0.1 + seed, 3, torch.qint32).t(),
        "by channel": torch.quantize_per_channel(dense, scales, points, 0, torch.quint8),
        "float points": torch.quantize_per_channel(dense, scales.float(), points.float(), 0, torch.quint8),
        "nested": torch.nested.nested_tensor([dense[2, :2], dense[3]]),
    }


def load_weights_only(path):
    """From torch 2.16 on, nested tensors must be allowed."""
    with torch.serialization.safe_globals([torch._utils._rebuild_nested_tensor]):
        return torch.load(path, weights_only=True)


def make_model(seed=0, width=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3))


def train(model, optimizer, steps=2, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 5, generator=generator)).square().sum().backward()
        optimizer.step()


def numbered(number, size=300):
    """A state in which every part tells which one it is."""
    return {"a": np.full(size, number, np.float32), "b": np.full((3, 7), number), "n": number}


def assert_same(actual, expected, where=""):
    """Equal in type, order and every bit."""
    assert type(actual) is type(expected), where
    if isinstance(expected, torch.Tensor) and expected.is_nested:
        assert_same(actual.unbind(), expected.unbind(), where)
    elif isinstance(expected, torch.Tensor) and (expected.is_quantized or expected.layout != torch.strided):
        assert (actual.dtype, actual.layout) == (expected.dtype, expected.layout), where
        dense = torch.dequantize if expected.is_quantized else torch.Tensor.to_dense
        assert_same(dense(actual), dense(expected), where)
        assert not expected.is_sparse or actual.is_coalesced() == expected.is_coalesced(), where
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert bits(actual) == bits(expected), where
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"{where} keys")
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}.{index}")
    elif isinstance(expected, float):
        assert actual.hex() == expected.hex() or (math.isnan(actual) and math.isnan(expected)), where
    else:
        assert actual == expected, where


def bits(value):
    if isinstance(value, np.ndarray):
        return value.tobytes()
    plain = value.detach().cpu().resolve_conj().resolve_neg()
    if plain.is_complex():
        plain = torch.view_as_real(plain)
    return plain.view(getattr(torch, f"int{8 * plain.element_size()}")).numpy().tobytes()


def flip(path, position, bit=0):
    with path.open("r+b") as file:
        file.seek(position, os.SEEK_END if position < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1 << bit]))


def shards(folder):
    return sorted(Path(folder).glob("shard-*"))


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def python(script, *args, **options):
    """Run a script in a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


class Child:
    """A function running in a forked process."""

    def __init__(self, work, *args):
        self._outcome = tempfile.TemporaryFile()  # noqa: SIM115
        self.pid = os.fork()
        if self.pid == 0:
            try:
                gc.freeze()  # a collection would copy every page of the parent's objects
                torch.set_num_threads(1)  # the parent's OpenMP threads are not here
                try:
                    outcome = work(*args), None
                except BaseException:
                    outcome = None, traceback.format_exc()
                pickle.dump(outcome, self._outcome)
                self._outcome.flush()
            finally:
                os._exit(0)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.result()

    def result(self, timeout_s=90):
        """What the function returned, or "killed"."""
        deadline = time.monotonic() + timeout_s
        while not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                self.kill()
                raise AssertionError("the child did not finish")
            time.sleep(0.002)
        self.pid = None
        with self._outcome as file:
            if os.WIFSIGNALED(ended[1]):
                return "killed"
            file.seek(0)
            value, failure = pickle.load(file)
        assert failure is None, failure
        return value


def world(size, work, *args):
    """Run `work(rank, *args)` in a gloo process group whose store lives in rank 0, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

        def main(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            timeout = timedelta(seconds=40)
            fd = listener.fileno() if rank == 0 else None
            store = dist.TCPStore("127.0.0.1", port, size, rank == 0, timeout, master_listen_fd=fd)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
            result = work(rank, *args)
            dist.barrier()
            return result

        children = [Child(main, rank) for rank in range(size)]
    results, failures = [], []
    for rank, child in enumerate(children):
        try:
            results.append(child.result())
        except AssertionError as error:
            failures.append(f"rank {rank}: {error}")
    assert not failures, "\n".join(failures)
    return results


def wait_for(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
