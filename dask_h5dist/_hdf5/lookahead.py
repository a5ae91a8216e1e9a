"""Guessing what HDF5 will read next, from the node of an index that it has just read.

HDF5 follows one address at a time, which over a network is a round trip each. Only HDF5 interprets what is
fetched, so a wrong guess costs time and nothing else. The guesses assume 8-byte addresses and HDF5's default
sizes of nodes; the layouts are in its file format specification.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

_Parser: TypeAlias = Callable[[bytes], Iterator["Guess"]]

_MAX_NAMES = 5000  # The index of a larger group is not fetched whole just to find one name.
_CHUNK_RECORDS = (10, 11)
_CONTINUATION, _LAYOUT = 0x10, 0x08
_CHUNKED_IN_BTREE = b"\x03\x02"  # The version and class of a layout.
_ORDER_BYTES = {0x02: 8, 0x15: 2}  # Of the counter in the messages on links and on attributes.


class Guess(NamedTuple):
    address: int
    size: int
    parser: _Parser | None = None  # For a node that has children itself.


def _integer(node: bytes, offset: int, size: int = 8) -> int:
    return int.from_bytes(node[offset : offset + size], "little")


def _last_addresses(node: bytes, count: int) -> tuple[int, ...]:
    """Those that stand just before the checksum."""
    return struct.unpack_from(f"<{count}Q", node, len(node) - 4 - 8 * count)


def _btree_1(node: bytes, level: int | None = None) -> Iterator[Guess]:
    is_chunks, used = node[4] == 1, min(64, _integer(node, 6, 2))
    if level not in (None, node[5]) or (is_chunks and not node[5]):  # Its children are the data.
        return
    key = (len(node) - 24 - 64 * 8) // 65 if is_chunks else 8
    parser = partial(_btree_1, level=node[5] - 1) if is_chunks else None
    for child in range(used):
        yield Guess(_integer(node, 24 + key + child * (key + 8)), len(node), parser)


def _width(number: int) -> int:
    return (number.bit_length() + 7) // 8


def _btree_2(header: bytes) -> Iterator[Guess]:
    kind, size, record, depth, root, count, total = struct.unpack_from("<5xBIHH2xQHQ", header)
    if depth > 8 or (kind not in _CHUNK_RECORDS and total > _MAX_NAMES):
        return
    # A pointer has an address, the child's count of records, and above depth 1 that of all below it.
    below = (size - 10) // record
    count_bytes, pointer_bytes = _width(below), [0]
    for level in range(1, depth + 1):
        pointer_bytes.append(pointer := 8 + count_bytes + (_width(below) if level > 1 else 0))
        most = (size - 10 - pointer) // (record + pointer)
        below = (most + 1) * below + most

    def children(level: int, records: int, node: bytes) -> Iterator[Guess]:
        for child in range(records + 1 if level and node.startswith(b"BTIN") else 0):
            offset = 6 + records * record + child * pointer_bytes[level]
            parser = partial(children, level - 1, _integer(node, offset + 8, count_bytes))
            yield Guess(_integer(node, offset), size, parser)

    yield Guess(root, size, partial(children, depth, count))


def _extensible_array(index: bytes) -> Iterator[Guess]:
    entry, addresses = (len(index) - 18 - 31 * 8) // 4, _last_addresses(index, 31)

    def data_blocks(count: int, entries: int, node: bytes) -> Iterator[Guess]:
        if node.startswith(b"EASB"):
            yield from (
                Guess(at, 32 + entries * entry + entries // 256) for at in _last_addresses(node, count)
            )

    yield from (Guess(address, 32 + 64 * entry) for address in addresses[:6])
    for number, address in enumerate(addresses[6:], 4):
        count, entries = 1 << number // 2, 16 << (number + 1) // 2
        bitmaps = count * -(-entries // 8192) if entries > 1024 else 0
        yield Guess(address, 22 + bitmaps + 8 * count, partial(data_blocks, count, entries))


def _fixed_array(header: bytes) -> Iterator[Guess]:
    entry, count, address = struct.unpack_from("<6xBxQQ", header)
    yield Guess(address, 64 + count * entry + count // 128)


def _fractal_heap(block: bytes) -> Iterator[Guess]:
    """It has the names of a large group, or many attributes, in rows of four blocks that double in size."""
    for place, address in enumerate(_last_addresses(block, (len(block) - 21) // 8)[:32]):
        yield Guess(address, 1024 << max(0, place // 4 - 1))


def _heap_header(header: bytes) -> Iterator[Guess]:
    first_size, offset_bits, root, rows = struct.unpack_from("<112xQ8xH2xQH", header)
    size = 17 + (offset_bits + 7) // 8 + 32 * rows if rows else first_size
    yield Guess(root, size, _by_signature)


def _by_signature(node: bytes) -> Iterator[Guess]:
    return iter(guesses_from(node))


def _messages(prefix: int, block: bytes, offset: int = 4) -> Iterator[Guess]:
    """Of an object header. Each message has a prefix of 4 bytes, or 6 where their order is tracked."""
    while offset + prefix <= len(block) - 4:
        kind, body = block[offset], block[offset + prefix : offset + prefix + _integer(block, offset + 1, 2)]
        if kind == _CONTINUATION and len(body) == 16:
            yield Guess(_integer(body, 0), _integer(body, 8), partial(_messages, prefix))
        elif kind == _LAYOUT and body.startswith(_CHUNKED_IN_BTREE):
            # Only the root, which lists all the chunks of most variables, and so saves each a round trip.
            yield Guess(_integer(body, 3), 24 + 64 * 8 + 65 * (8 + 8 * body[2]))
        elif kind in _ORDER_BYTES and len(body) >= 18:  # The heap and the indexes of links or attributes.
            first = 2 + (_ORDER_BYTES[kind] if body[1] & 1 else 0)
            yield from (
                Guess(_integer(body, at), 256, _by_signature) for at in range(first, len(body) - 7, 8)
            )
        offset += prefix + len(body)


def _object_header(header: bytes) -> Iterator[Guess]:
    flags = header[5]
    start = 6 + (16 if flags & 0x20 else 0) + (4 if flags & 0x10 else 0) + (size_bytes := 1 << (flags & 3))
    end = start + _integer(header, start - size_bytes, size_bytes) + 4
    return _messages(6 if flags & 4 else 4, header[:end], start)


_PARSERS: dict[bytes, _Parser] = {
    b"OHDR": _object_header,
    b"TREE": _btree_1,
    b"BTHD": _btree_2,
    b"EAIB": _extensible_array,
    b"FAHD": _fixed_array,
    b"FRHP": _heap_header,
    b"FHIB": _fractal_heap,
}


def guesses_from(node: bytes, parser: _Parser | None = None) -> list[Guess]:
    """The children of a node; none if it is no node of an index."""
    parser = parser or _PARSERS.get(node[:4])
    with suppress(struct.error, IndexError, ZeroDivisionError):
        return list(parser(node)) if parser else []
    return []


def is_index_node(start: bytes) -> bool:
    return start in _PARSERS
