"""Files of format version 1 keep loading, and are what `docs/format.md` says they are."""

import json
import struct
import zlib
from argparse import Namespace
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from safetensors import safe_open
from safetensors.numpy import load_file

import endospore as es
from tests.checkpoint.helpers import KEY, assert_same, composite_tensors

FIXTURES = Path(__file__).parent.parent / "fixtures" / "format-1"


def fixture_state():
    """What every fixture holds. The series' step was saved by two ranks, with `weight` cut by columns."""
    tied = torch.arange(4, dtype=torch.bfloat16)
    return {
        "weight": torch.arange(15.0).reshape(3, 5),
        "tied": [tied, tied],
        "complex": torch.tensor([1 + 2j], dtype=torch.complex128),
        "empty": torch.empty(0, 2),
        "array": np.arange(3, dtype=np.uint16),
        "values": {7: (0.1, float("inf"), 2**70, b"\xff", "é", None), "n": Counter([3]), "t": torch.int8},
    }


@pytest.mark.parametrize("name", ["file.safetensors", "encrypted.safetensors", "folder", "series/step-400"])
def test_version_1_still_loads(name):
    key = KEY if "encrypted" in name else None
    state = es.load(FIXTURES / name, key=key)
    assert_same(state, fixture_state())
    assert state["tied"][0] is state["tied"][1] and es.verify(FIXTURES / name, key=key).checksummed


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_version_1_with_records_and_copies_still_loads():
    state = es.load(FIXTURES / "records.safetensors")
    assert state.pop("head") is state.pop("embed") and state.pop("blob").read() == b"ab"
    stored, expected = state.pop("tensors"), composite_tensors()
    for name in ("by channel", "float points"):  # Versions of torch round ties apart, here in the last row.
        found, made = stored.pop(name), expected.pop(name)
        assert_same(found.dequantize()[:3], made.dequantize()[:3])
        assert found.q_per_channel_scales()[3] == made.q_per_channel_scales()[3]
        assert (found.int_repr()[3].int() - made.int_repr()[3]).abs().max() <= 1
    assert_same(stored, expected)
    config = {"depth": 1, "root": Path("a"), "mode": "max"}
    assert state == {"config": config, "args": Namespace(layout=torch.sparse_coo)}


def test_a_version_1_series_keeps_its_steps_and_metrics():
    (saved,) = es.Checkpoints(FIXTURES / "series").list()
    assert (saved.step, saved.metrics) == (400, {"loss": 0.25})


def test_a_reader_written_from_the_specification_agrees(tmp_path):
    array = np.arange(100_000, dtype="<f4")
    es.save({"x": array}, tmp_path / "x.safetensors", key=KEY)
    sealed = (tmp_path / "x.safetensors").read_bytes()

    assert sealed[:20] == b"\x89ENDOSPORE-AEAD\n\1\0\0\0"
    assert struct.unpack("<I", sealed[68:72]) == (zlib.crc32(sealed[:68]),)
    cipher = AESGCM(HKDF(SHA256(), 32, sealed[20:52], b"endospore file key").derive(KEY))
    assert cipher.decrypt(struct.pack("<QI", 0, 2), sealed[52:68], sealed[:52]) == b""
    chunks = [sealed[at : at + 65_552] for at in range(72, len(sealed), 65_552)]
    data = b"".join(
        cipher.decrypt(struct.pack("<QI", i, i == len(chunks) - 1), chunk, None)
        for i, chunk in enumerate(chunks)
    )

    (length,) = struct.unpack("<Q", data[:8])
    header, payload = data[8 : 8 + length], data[8 + length :]
    opening = b'{"__metadata__":{"endospore.crc32":"'
    assert header.startswith(opening + b"%08x" % zlib.crc32(header[len(opening) + 8 :]))
    metadata = json.loads(header)["__metadata__"]
    assert (
        metadata["endospore.blocks"]
        == f"{zlib.crc32(payload[:262_144]):08x}{zlib.crc32(payload[262_144:]):08x}"
    )
    assert json.loads(metadata["endospore.tree"]) == {"dict": {"x": {"array": "x"}}}
    assert payload == array.tobytes()


def test_what_stock_safetensors_accepts_is_read_or_explained(tmp_path):
    header = b' \n{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    (path := tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"a")
    assert es.load(path, arrays="numpy")["w"] == load_file(path)["w"] == 97

    es.save(load_file(path), path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    header = json.dumps({"w": json.loads(header)["w"], "__metadata__": metadata}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"b")
    with pytest.raises(es.CorruptCheckpointError, match="another program has rewritten it"):
        es.load(path)
