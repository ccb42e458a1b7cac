"""The speed at which a replacement gets its state from a replica, beside memcpy into fresh memory.

python benchmarks/transfer.py [--megabytes 1024]
"""

import argparse
import math
import mmap
import multiprocessing
import os
import tempfile
import time
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from results import record

from endospore.pytorch.comm.group import world_spec
from endospore.pytorch.comm.manager import CommManager
from endospore.pytorch.state.capture import capture
from endospore.recovery.hostmem.slots import MemorySlots, new_memory
from endospore.recovery.runtime import peer_transfer

WAYS = ("memcpy", "endospore, one host", "endospore, over gloo")
ROUNDS = 5


def tensors(megabytes, make):
    """Matrices of 16 MiB, each with its bias."""
    shapes = [(2048, 2048), (2048,)] * (megabytes // 16)
    return {str(index): make(shape) for index, shape in enumerate(shapes)}


def untouched(shape):
    """`torch.empty` would hand out the pages of the round before."""
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=torch.float32).view(shape)


def connect(rank, path):
    comm = CommManager(lambda: dist.FileStore(path, 2), world_spec(rank, 2, "gloo", 120))
    comm.connect(1)
    return comm


def donate(path, memory, megabytes, turns):
    comm, contents = connect(0, path), capture(tensors(megabytes, torch.ones))
    while turns.recv():
        turns.send(True)
        peer_transfer.send(comm, contents, [1], MemorySlots(memory))
    comm.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    megabytes, memory = parser.parse_args().megabytes, new_memory()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        turns, theirs = multiprocessing.Pipe()
        arguments = f"{folder}/store", memory, megabytes, theirs
        donor = multiprocessing.get_context("fork").Process(target=donate, args=arguments, daemon=True)
        donor.start()
        comm, own = connect(1, arguments[0]), tensors(megabytes, torch.ones)
        speeds = {way: [] for way in WAYS}
        for way in WAYS * ROUNDS:
            fresh = tensors(megabytes, untouched)
            if way != "memcpy":
                turns.send(True)
                turns.recv()
            began = time.perf_counter()
            if way == "memcpy":
                for name, tensor in fresh.items():
                    np.copyto(tensor.numpy(), own[name].numpy())
            else:
                assert peer_transfer.receive(comm, fresh, 0, MemorySlots(memory) if "host" in way else None)
            speeds[way].append(sum(t.nbytes for t in own.values()) / (time.perf_counter() - began) / 1e9)
            assert all(torch.equal(tensor, own[name]) for name, tensor in fresh.items())
            del fresh
        turns.send(False)
        donor.join(60)
        comm.close()
    figures = {way: median(found) for way, found in speeds.items()}
    for way, speed in figures.items():
        print(f"{way:22} {speed:5.2f} GB/s  {speed / figures['memcpy']:.2f} of memcpy")
    record(f"Transfer of {megabytes} MiB to a replacement", "GB/s", figures)


if __name__ == "__main__":
    main()
