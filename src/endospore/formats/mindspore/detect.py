"""Telling MindSpore's files apart. They have no magic numbers, and three kinds are all named `.ckpt`."""

from __future__ import annotations

import re

from endospore.errors import UsageError
from endospore.formats.mindspore.protobuf import MAX_TEXT_BYTES, read_varint

#: The field that MindSpore skips and that we use in a `.ckpt`, and how our content in it begins.
OUR_FIELD, OUR_MAGIC = 15, b"endospore"
#: How each encrypted block begins.
MAGICS = {"AES-GCM": b"\xd8\x5e\x3a\x7f", "AES-CBC": b"\xd9\x5e\x3a\x7f", "SM4-CBC": b"\xda\x5e\x3a\x7f"}
CIPHERS = tuple(MAGICS)
RANK_FOLDER = re.compile(r"rank_([0-9]{1,9})")
UNIFIED_INDEX = "param_name_map.json"

_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_OURS = re.compile(rb"\x7a" + _VARINT + OUR_MAGIC)
_FIRST_NAME = re.compile(rb"\x0a" + _VARINT + rb"\x0a(" + _VARINT + rb")")
_ONLY_NUMBERS = re.compile(rb"(\x08[\x80-\xff]*[\x00-\x7f]?)*")
_DIALECT = re.compile(rb'"format"\s*:\s*"ms"|"(crc_num|remove_redundancy)"\s*:\s*"|:\s*"Int4"\s*[,}]')


def cipher_of(head: bytes) -> str | None:
    return next((name for name, magic in MAGICS.items() if head.startswith(magic)), None)


def is_rank_folder(name: str) -> bool:
    return RANK_FOLDER.fullmatch(name) is not None


def _first_body(head: bytes) -> tuple[int, bytes] | None:
    """In a file of named records, the key of the field after the first name, and the start of its body."""
    if not (match := _FIRST_NAME.match(head)):
        return None
    try:
        name_bytes, at = read_varint(head, match.start(1))
        if len(head) - 12 < at + name_bytes <= at + MAX_TEXT_BYTES and len(head) >= MAX_TEXT_BYTES:
            return 0x1A, b""  # a name that fills the head
        length, start = read_varint(head, at + name_bytes + 1)
        head[at : at + name_bytes].decode()
    except ValueError:
        return None
    return head[at + name_bytes], head[start : start + length]


def is_group_info(head: bytes) -> bool:
    """Whether a file is group info, whose records hold only ranks. A checkpoint's also hold a type."""
    first = _first_body(head)
    return first is not None and first[0] == 0x12 and _ONLY_NUMBERS.fullmatch(first[1]) is not None


def is_ckpt(head: bytes) -> bool:
    first = _first_body(head)
    return bool(_OURS.match(head)) or (
        first is not None and first[0] in b"\x12\x1a" and not is_group_info(head)
    )


def is_mindir(head: bytes) -> bool:
    return head.startswith(b"\x0a") and b"\x12\x09MindSpore" in head[:40] and not is_ckpt(head)


def is_strategy(head: bytes) -> bool:
    in_json = re.search(rb'"parallel_(layout|strategy)_item"', head.replace(b"\0", b""))
    return bool(re.match(rb"\x08" + _VARINT + rb"[\x12\x1a]", head) or (in_json and b"{" in head[:16]))


def is_dialect(head: bytes) -> bool:
    """Whether a safetensors file has MindSpore's metadata."""
    return b"endospore." not in head[:64] and _DIALECT.search(head) is not None


def not_a_checkpoint(location: object) -> UsageError:
    return UsageError(
        f"{location} is a strategy file, not a checkpoint. Open the folder of ranks that it describes."
    )
