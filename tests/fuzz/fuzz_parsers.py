"""Mutates small checkpoints of every foreign format, and reads them. Only `EndosporeError` may come out.

python -m tests.fuzz.fuzz_parsers --seconds 60 --seed 0
"""

import argparse
import collections
import faulthandler
import io
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

import endospore as es
from endospore.formats.mindspore.encryption import BlockEncryptor
from tests.checkpoint.helpers import Config, Mode, composite_tensors, make_model
from tests.formats.helpers import CIPHERS, FILES, FIXTURES, KEY, SETS, SHARDED, key_of, varint, weights

SLOW_S = 5
NUMBERS = [0, 1, 2, 127, 128, 255, 2**16, 2**31 - 1, 2**32, 2**62, 2**63, -1, -2]
TOKENS = [
    b"null",
    b"[]",
    b"{}",
    b'""',
    b"-1",
    b"1e999",
    b"[[0]]",
    b"true",
    b'"\\ud800"',
    b'"../x"',
    b"9" * 30,
]
OPCODES = [bytes([code]) for code in b"()]}NRbQtesua0.K\x81\x85\x86\x87\x88\x8f\x90\x93\x94"] + [
    b"h\x01",
    b"h\x05",
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, other, length = (
            rng.randrange(len(data) + 1),
            rng.randrange(len(data) + 1),
            rng.choice([1, 2, 4, 8, 40]),
        )
        number = rng.choice(NUMBERS)
        fixed = (number % 2**64).to_bytes(8, "little")[:length]
        start, stop, new = rng.choice(
            [
                (at, at + 1, bytes([rng.randrange(256)])),
                (at, at + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])),
                (at, at + 1, bytes([rng.randrange(6)])),
                (at, at + 1, varint(number)),
                (at, at + 1, str(number).encode()),
                (at, at + 1, rng.choice(TOKENS)),
                (at, at + rng.randrange(3), rng.choice(OPCODES)),
                (at, at + len(fixed), fixed),
                (at, at + length, data[other : other + length]),
                (at, at, data[other : other + length]),
                (at, at + length, b""),
                (at, len(data), b""),
            ]
        )
        data[start:stop] = new
    return bytes(data)


def spoil(file, rng):
    """Mutate a file. Checksums and ciphers stop most mutations early, so some are made underneath them."""
    if file.suffix == ".pt" and rng.random() < 0.7:
        with zipfile.ZipFile(file) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        chosen = rng.choice(
            [name for name in entries if name.endswith((".pkl", ".py")) or rng.random() < 0.02]
        )
        with zipfile.ZipFile(file, "w", rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])) as archive:
            for name, data in entries.items():
                archive.writestr(name, mutated(data, rng) if name == chosen else data)
    elif file.name == "sealed.ckpt":
        sealer, data = BlockEncryptor(rng.choice(CIPHERS), KEY), mutated(file.read_bytes(), rng)
        step = rng.choice([7, 16, 1000])
        file.write_bytes(
            b"".join(sealer.seal([memoryview(data[at : at + step])]) for at in range(0, len(data), step))
        )
    else:
        file.write_bytes(mutated(file.read_bytes(), rng))


def make_unusual(root, state):
    """Files with tensors that are not dense, with objects, and with weights in subfolders."""
    objects = {"config": Config(1, Path("p"), Mode.MAX), "blob": io.BytesIO(b"ab"), "keys": {Mode.MIN: 1}}
    others = [torch.tensor([1j]).conj(), torch.empty(1, device="meta"), np.array(["a"]), np.ones((2, 2)).T]
    torch.save(composite_tensors(), root / "composite.pt")
    torch.save(
        {**objects, "others": others, "self": (loop := Config(0, 0, 0))},
        root / "objects.pt",
        pickle_protocol=5,
    )
    loop.root = [loop, torch.ones(1)]
    torch.save(loop, root / "loop.pt")
    torch.save(make_model(), root / "module.pt")
    torch.save(make_model(), root / "module.bin", _use_new_zipfile_serialization=False)
    torch.jit.script(make_model()).save(root / "script.pt")
    with (
        zipfile.ZipFile(root / "two.pt") as old,
        zipfile.ZipFile(root / "deflated.bin", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    es.save({**composite_tensors(), **objects, "args": state["numpy"]}, root / "records")
    es.convert(root / "records", root / "records.ckpt", checksum=False)
    es.convert(root / "records", root / "our-dcp", format="dcp", select=["coo", "config", "blob", "keys"])
    for part in ("unet", "2_Dense"):
        es.convert(SHARDED / "tp2", root / "pipeline" / part, shard_bytes=600)
    (root / "pipeline/model_index.json").write_text('{"unet": ["diffusers", "UNet"], "vae": [null, null]}')
    (root / "pipeline/modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    (root / "pipeline/unet/config.json").write_text('{"dtype": "float32", "text": {"model_type": "t"}}')
    torch.save(state, root / "pipeline/optimizer.pt")


def make_seeds(root):
    """For each family of parsers: the paths to open, each with its key and the files to mutate."""
    shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
    base = torch.arange(12.0).reshape(3, 4)
    state = {
        "model": collections.OrderedDict(w=torch.nn.Parameter(base), t=base.T, u=base.to(torch.uint16)),
        "plain": [{1: b"a"}, {2}, 1j, (None, 2.5), collections.deque([1]), torch.device("cpu"), torch.int8],
        "numpy": argparse.Namespace(a=np.arange(3), s=np.float32(1), path=Path("p")),
    }
    torch.save(state, root / "two.pt")
    torch.save(state, root / "five.pt", pickle_protocol=5)
    torch.save({**state, "model": base}, root / "old.bin", _use_new_zipfile_serialization=False)
    dcp.save({"model": state["model"], "groups": [{"betas": (0.9, base)}]}, checkpoint_id=root / "dcp")
    es.save({"model": weights(), "step": 1, "tag": "x", "none": None}, root / "ours.ckpt")
    es.convert(root / "ours.ckpt", root / "unchecked.ckpt", checksum=False)
    es.convert(SHARDED / "tp2", root / "hf", shard_bytes=600)
    make_unusual(root, state)
    shutil.copy(root / "ckpt/append_dict.ckpt", root / "sealed.ckpt")
    seeds = collections.defaultdict(list)

    def add(family, path, pattern=None, key=None):
        path = root / path
        files = [file for file in sorted(path.glob(pattern)) if file.is_file()] if pattern else [path]
        seeds[family].append((path, key, files))

    for name, file in FILES.items():
        add(name.split("/")[0], name, key=key_of(file))
    for name in SETS:
        add("ranks", f"sharded/{name}", "rank_*/*")
        add("strategies", f"sharded/{name}", "strategy.*")
    for name in ("two.pt", "five.pt", "old.bin"):
        add("torch", name)
    add("ours", "ours.ckpt"), add("ours", "unchecked.ckpt"), add("encrypted", "sealed.ckpt", key=KEY)
    add("dcp", "dcp", "*"), add("dcp", "dcp", ".metadata"), add("group info", "group_info.pb")
    add("indexes", "hf", "*.json"), add("indexes", "sharded/dp2_tp2_opt/unified", "*")
    add("composite", "composite.pt"), add("records", "records.ckpt"), add("torch", "deflated.bin")
    add("objects", "objects.pt"), add("objects", "loop.pt"), add("dcp", "our-dcp", ".metadata")
    add("modules", "module.pt"), add("modules", "module.bin"), add("modules", "script.pt")
    add("subfolders", "pipeline", "**/*.json"), add("subfolders", "pipeline", "*.*")
    return seeds


def exercise(path, key, rng, scratch):
    verify = rng.random() < 0.5
    loaded = es.load(path, arrays="numpy", key=key, verify=verify)
    es.load(path, key=key, verify=verify)
    if isinstance(loaded, dict):
        es.load_into(dict.fromkeys(loaded), path, key=key, verify=verify, strict=False)
    if path.name == "pipeline":
        es.convert(path, scratch / "converted", format="huggingface", dtype="float16")
        shutil.rmtree(scratch / "converted")
    es.verify(path, key=key)
    if rng.random() < 0.2:
        es.convert(path, scratch / rng.choice(["a.ckpt", "a.pt", "a.safetensors"]), key=key, verify=verify)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--families", nargs="+", help="only these kinds of file, as the summary names them")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    counts, failures = collections.Counter(), {}
    with tempfile.TemporaryDirectory() as folder:
        seeds = make_seeds(Path(folder))
        seeds = {family: seeds[family] for family in arguments.families or seeds}
        if sys.platform == "linux":  # so that believing a false size is a MemoryError, and a finding
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
        deadline = time.monotonic() + arguments.seconds
        while time.monotonic() < deadline:
            case = f"{arguments.seed}:{counts.total()}"
            rng = random.Random(case)
            family = rng.choice(sorted(seeds))
            path, key, files = rng.choice(seeds[family])
            file = rng.choice(files)
            original, started = file.read_bytes(), time.monotonic()
            spoil(file, rng)
            faulthandler.dump_traceback_later(10 * SLOW_S, exit=True)
            try:
                exercise(path, key, rng, Path(folder))
                outcome = "read"
            except es.EndosporeError:
                outcome = "refused"
            except Exception as error:
                outcome, place = "FAILED", traceback.extract_tb(error.__traceback__)[-1]
                failures.setdefault(
                    (place.filename, place.lineno), f"{case}, {file.name}\n{traceback.format_exc()}"
                )
            if time.monotonic() - started > SLOW_S:
                failures[family] = f"{case}, {file.name}: took over {SLOW_S} s"
            counts[family, outcome] += 1
            file.write_bytes(original)
        faulthandler.cancel_dump_traceback_later()
    for family in sorted(seeds):
        print(
            f"{family:12}",
            *(f"{counts[family, outcome]:7} {outcome}" for outcome in ("read", "refused", "FAILED")),
        )
    for failure in failures.values():
        print(f"\ncase {failure}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
