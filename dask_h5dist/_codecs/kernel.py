"""The compiled kernel, which codes gzip chunks. Where it was not built, libraries do the same more slowly.

`H5DIST_KERNEL=off` in the environment leaves it unused, and `H5DIST_KERNEL=plain` keeps it from using vector
instructions.
"""

import os
import zlib
from functools import partial

import numpy as np

from dask_h5dist._codecs.buffers import scratch

try:
    from dask_h5dist._codecs import _kernel as compiled
except ImportError:
    is_built = False
else:
    is_built = True

__all__ = ["MAX_CHUNK_BYTES", "compiled", "gzip_coder", "in_use", "is_built", "memory"]

MAX_CHUNK_BYTES = 1 << 30
memory = partial(scratch, "kernel")


def _agrees_with_zlib() -> bool:
    """Any compiler may have built the kernel, and a wrong build would write chunks that nobody can read."""
    mixed = np.arange(1 << 16, dtype=np.uint32) ** 3 * np.uint32(2654435761)
    # Planes that become literals, and matches.
    data = np.concatenate([(mixed >> 26) + (mixed >> 17 & 15), (mixed >> 30).cumsum() // 4]).astype(np.uint8)
    items = np.stack(np.split(data, 2), axis=1).view(np.uint16)[:, 0]
    axes = ((len(items), len(items), range(len(items)), range(len(items))),)
    fresh, table = partial(np.empty, dtype=np.uint8), np.zeros((1, 2), np.int64)
    try:
        coded, planes, decoded = fresh(compiled.room(len(data))), fresh(len(data)), fresh(len(data))
        compiled.code_chunks(items, axes, True, 0, table, coded, fresh)
        stream = coded[: table[0, 0]]
        compiled.inflate(stream, planes, fresh)
        compiled.transpose(planes, 2, decoded, False)
        return (
            zlib.decompress(stream.data) == data.tobytes()
            and zlib.crc32(stream.data) == int(table[0, 1])
            and decoded.tobytes() == items.tobytes()
        )
    except (ValueError, zlib.error):
        return False


def _start() -> str | None:
    """Why the kernel is not to be used, if there is a reason."""
    setting = os.environ.get("H5DIST_KERNEL")
    if not is_built:
        return "the kernel is not built; install again with a C compiler"
    if setting == "off":
        return "H5DIST_KERNEL=off"
    compiled.allow_vectors(setting != "plain")
    return None if _agrees_with_zlib() else "the kernel fails its self-test; build it with another compiler"


_why_unused = _start()
in_use = _why_unused is None


def gzip_coder() -> str:
    """Say what reads and writes gzip chunks in this process: the compiled kernel, or the slower libraries.

    Either reads what the other writes. On a cluster, ``client.run(h5d.gzip_coder)`` asks every worker.

    Returns
    -------
    str
        Such as ``"compiled kernel (AVX2)"``, or ``"ISA-L and libdeflate"`` with the reason.

    Examples
    --------
    >>> h5d.gzip_coder().startswith(("compiled kernel", "ISA-L and libdeflate"))
    True
    """
    if in_use:
        return f"compiled kernel ({compiled.instructions()})"
    return f"ISA-L and libdeflate ({_why_unused})"
