"""Moving the chunks of a new file behind all of its metadata, by editing its indexes of chunks.

HDF5 puts the nodes of an index among the chunks, so a remote reader needs a request for each. And it chooses
the places itself, whereas the parts of an upload lie where they must. So each chunk is first entered with one
byte, and gets its real place once the file is closed. The indexes are B-trees of version 1, which have no
checksum, and in which only the leaves' sizes and addresses count.
"""

import struct
from collections.abc import Mapping

import numpy as np

from dask_h5dist._io.base import Writer
from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import WriteError

LEAF_START = b"TREE\x01\x00"

_CHILDREN = 64  # Of a node, which begins with a header of 24 bytes and ends with one more key.
_SUPERBLOCK = struct.Struct("<28sQ8s")  # Of version 2, with the end of the file in the middle.
_MASK = 0xFFFFFFFF


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _MASK


def _lookup3(data: bytes) -> int:
    """Bob Jenkins's hash, which is the checksum of HDF5's structures."""
    state = [0xDEADBEEF + len(data)] * 3
    blocks = list(struct.iter_unpack("<3I", data + bytes(-len(data) % 12)))
    for number, block in enumerate(blocks, 1):
        a, b, c = ((word + added) & _MASK for word, added in zip(state, block, strict=True))
        if number < len(blocks):
            for bits in (4, 6, 8, 16, 19, 4):
                a, b, c = b, (c + b) & _MASK, (a - c) & _MASK ^ _rotated(c, bits)
        state = [a, b, c]
    for bits in (14, 11, 25, 16, 4, 14, 24):
        c = ((c ^ b) - _rotated(b, bits)) & _MASK
        a, b, c = b, c, a
    return int(b)


def _set_end_of_file(writer: Writer, end: int) -> None:
    writer.read_into(old := bytearray(_SUPERBLOCK.size + 4), 0)
    before, _, after = _SUPERBLOCK.unpack_from(old)
    assert _lookup3(bytes(old[:-4])) == int.from_bytes(old[-4:], "little"), (
        "the superblock is of another kind"
    )
    new = _SUPERBLOCK.pack(before, end, after)
    writer.write([new, _lookup3(new).to_bytes(4, "little")], 0)


def move_chunks(
    writer: Writer, leaves: Mapping[int, int], placeholders: Array, table: Array, end: int
) -> None:
    """Give the chunks at the offsets `placeholders` the `offset`, `size` and `mask` in a table.

    `leaves` has the size of each leaf by its offset, and `end` is where the HDF5 file is to end.
    """
    order, moved = np.argsort(placeholders), 0
    known = placeholders[order]
    for offset, size in leaves.items() if len(table) else ():
        writer.read_into(node := bytearray(size), offset)
        key = (size - 24 - 8 * _CHILDREN) // (_CHILDREN + 1)
        fields = {
            "names": ["size", "mask", "offset"],
            "formats": ["<u4", "<u4", "<u8"],
            "offsets": [0, 4, key],
        }
        entries: Array = np.frombuffer(node, np.dtype(fields), int.from_bytes(node[6:8], "little"), 24)  # type: ignore[call-overload]
        places = np.minimum(known.searchsorted(entries["offset"]), len(known) - 1)
        found = known[places] == entries["offset"]
        for name in ("size", "mask", "offset"):
            entries[name][found] = table[name][order[places[found]]]
        moved += int(found.sum())
        writer.write([node], offset)
    if moved != len(table):
        raise WriteError(f"The layout of {writer.name} does not read back; check the disk and merge again.")
    _set_end_of_file(writer, end)
