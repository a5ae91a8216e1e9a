"""The compiled kernel, which codes gzip chunks. Where it was not built, libraries do the same more slowly.

`H5DIST_KERNEL=off` in the environment leaves it unused, and `H5DIST_KERNEL=plain` keeps it from using vector
instructions.
"""

import os
from functools import partial

from dask_h5dist._codecs.buffers import scratch

_SETTING = os.environ.get("H5DIST_KERNEL", "")

try:
    from dask_h5dist._codecs import _kernel as compiled
except ImportError:
    is_built = False
else:
    is_built = True
    compiled.allow_vectors(_SETTING != "plain")

__all__ = ["MAX_CHUNK_BYTES", "compiled", "gzip_coder", "in_use", "is_built", "memory"]

MAX_CHUNK_BYTES = 1 << 30
in_use = is_built and _SETTING != "off"
memory = partial(scratch, "kernel")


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
        return f"compiled kernel ({'AVX2' if compiled.uses_vectors() else 'plain'})"
    reason = "H5DIST_KERNEL=off" if is_built else "the kernel is not built; install again with a C compiler"
    return f"ISA-L and libdeflate ({reason})"
