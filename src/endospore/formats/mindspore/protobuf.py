"""The protobuf wire format, walked in place.

A protobuf library would hold a whole file in memory, and stop at 2 GB. Here a field's payload is only
a stretch of the file until somebody asks for it. Malformed input raises `ValueError`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from endospore.storage.location import FileReader

#: A file may make us look at this many fields, which is enough for half a million tensors.
MAX_FIELDS = 4_000_000
MAX_TEXT_BYTES = 4096

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_KEY_AND_VARINT = 20


def read_varint(data: bytes | bytearray, at: int) -> tuple[int, int]:
    """An unsigned number, and the position after it."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value & (1 << 64) - 1, at + index + 1
    raise ValueError("a number is cut short or too long")


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


class ProtoReader:
    """Parses protobuf fields from a file through a small buffer. Payloads are ranges of the file."""

    def __init__(self, reader: FileReader, *, fields_per_message: int = MAX_FIELDS) -> None:
        self.reader = reader
        self._fields_per_message = fields_per_message
        self._window = bytearray()
        self._start = 0
        self._budget = MAX_FIELDS

    def _at(self, start: int, nbytes: int) -> int:
        """Bring bytes into the window, and return where they begin in it."""
        if not self._start <= start <= self._start + len(self._window) - nbytes:
            ahead = min(self.reader.request_bytes // 64, self.reader.size - start)
            self._window, self._start = self.reader.read(start, max(nbytes, ahead)), start
        return start - self._start

    def field(self, start: int, stop: int) -> tuple[int, int | range, int]:
        """A field's number, its integer or the place of its payload, and where the next field begins."""
        self._budget -= 1
        if self._budget < 0:
            raise ValueError(f"it has more than {MAX_FIELDS} fields, which is the limit")
        first = self._at(start, min(_LONGEST_KEY_AND_VARINT, stop - start))
        key, at = read_varint(self._window, first)
        number, kind = divmod(key, 8)
        if kind in (_VARINT, _DELIMITED):
            length, at = read_varint(self._window, at)
        elif kind in (_FIXED64, _FIXED32):
            length = 8 if kind == _FIXED64 else 4
        else:
            raise ValueError(f"byte {start} does not begin a field")
        at += start - first
        end = at if kind == _VARINT else at + length
        if end > stop:
            if stop == self.reader.size:
                raise self.reader.cut_short(end)
            raise ValueError(f"the field at byte {start} runs past the end of its message")
        return number, _signed(length) if kind == _VARINT else range(at, end), end

    def fields(self, message: int | range) -> Iterator[tuple[int, int | range]]:
        at, stop = payload(message).start, payload(message).stop
        for _ in range(self._fields_per_message):
            if at == stop:
                return
            number, value, at = self.field(at, stop)
            yield number, value
        raise ValueError(f"a message has {self._fields_per_message} fields or more, which is past the limit")

    def message(self, value: int | range) -> ProtoMessage:
        return ProtoMessage(self, value)

    def data(self, value: int | range, limit: int) -> bytes:
        stretch = payload(value)
        if len(stretch) > limit:
            raise ValueError(
                f"the value at byte {stretch.start} has {len(stretch)} bytes; the limit is {limit}"
            )
        at = self._at(stretch.start, len(stretch))
        return bytes(self._window[at : at + len(stretch)])


def payload(value: int | range) -> range:
    if isinstance(value, int):
        raise ValueError("there is a number where a message or a text should be")
    return value


class ProtoMessage:
    """The fields of one message, by number. Of a field that should be single, the last counts."""

    def __init__(self, proto: ProtoReader, value: int | range) -> None:
        self._proto = proto
        self._fields: dict[int, list[int | range]] = {}
        for number, item in proto.fields(value):
            self._fields.setdefault(number, []).append(item)

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def _required(self, number: int) -> int | range:
        if number not in self._fields:
            raise ValueError(f"a message lacks its field {number}")
        return self._fields[number][-1]

    def stretch(self, number: int) -> range:
        return payload(self._required(number))

    def text(self, number: int) -> str:
        return self._proto.data(self._required(number), MAX_TEXT_BYTES).decode()

    def message(self, number: int) -> ProtoMessage:
        return ProtoMessage(self._proto, self._required(number))

    def messages(self, number: int) -> list[ProtoMessage]:
        return [ProtoMessage(self._proto, value) for value in self._fields.get(number, ())]

    def integer(self, number: int) -> int:
        """A number, which is zero if the field is absent."""
        return (0, *self.integers(number))[-1]

    def integers(self, number: int) -> tuple[int, ...]:
        """A repeated number, packed or not."""
        found = []
        for value in self._fields.get(number, ()):
            if isinstance(value, int):
                found.append(value)
                continue
            data, at = self._proto.data(value, 1 << 20), 0
            while at < len(data):
                item, at = read_varint(data, at)
                found.append(_signed(item))
        return tuple(found)


def varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(encoded) + bytes([value])


def numbers(number: int, values: Iterable[int]) -> bytes:
    return b"".join(varint(number << 3 | _VARINT) + varint(value) for value in values)


def delimited(number: int, data: bytes, *, more: int = 0) -> bytes:
    """A text or a message. With `more`, only its start: the caller writes that many further bytes."""
    return varint(number << 3 | _DELIMITED) + varint(len(data) + more) + data
