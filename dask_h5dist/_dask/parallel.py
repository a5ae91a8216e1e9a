"""Reading a view into memory now, with threads and processes of our own."""

from typing import Any

import dask.system
import numpy as np

from dask_h5dist._model.arguments import as_integer
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.nesting import shown
from dask_h5dist._read.processes import read_in_processes
from dask_h5dist._read.shared_memory import can_share
from dask_h5dist._read.view import View
from dask_h5dist.errors import ArgumentError

_MAX_THREADS = 16  # Beyond this, threads mostly wait for the interpreter.
_MAX_PROCESSES = 10
_BYTES_PER_PROCESS = 256 << 20  # Less than this is read before a process has started.


def _parse_workers(value: Any, name: str) -> int:
    count = as_integer(value, allow_bool=True)
    if count is None or (count < 1 and count != -1):
        raise ArgumentError(f"{name}={shown(value)}; expected a positive integer, or -1 to have it chosen.")
    return count


def _check_out(out: Any, view: View) -> None:
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray) or not out.flags.writeable:
        raise ArgumentError(
            f"out is a {type(out).__name__} that cannot be filled; expected a writeable NumPy array."
        )
    found, wanted = out.dtype, view.dtype
    if found.kind in "fc" and wanted.kind in "iu":  # NumPy calls int64 to float64 safe.
        holds = np.finfo(found).nmant + 1 >= 8 * wanted.itemsize
    elif wanted.kind in "mMV" or found.kind in "mMV":
        holds = np.can_cast(wanted, found, "equiv")
    else:
        holds = np.can_cast(wanted, found) and (found.kind == wanted.kind or found.kind in "iufc")
    if out.shape != view.shape or not holds:
        raise ArgumentError(
            f"out has shape {out.shape} and dtype {found}; expected {view.shape} and {wanted}."
        )


def read_view(view: View, out: Array | None = None, read_procs: int = 1, decomp_threads: int = -1) -> Array:
    processes = _parse_workers(read_procs, "read_procs")
    threads = _parse_workers(decomp_threads, "decomp_threads")
    if out is not None:
        _check_out(out, view)
    cores = dask.system.cpu_count()
    if processes == -1:
        size = int(np.prod(view.shape)) * view.dtype.itemsize
        processes = max(1, min(cores, _MAX_PROCESSES, size // _BYTES_PER_PROCESS))
    if not can_share(view.shape, view.dtype):
        processes = 1
    if threads == -1:
        threads = max(1, min(cores // processes, _MAX_THREADS))
    if processes == 1:
        result = view.read(None if out is None else np.asarray(out), threads)
    else:
        result = read_in_processes(view.source, view.selection, view.filling, out, processes, threads)
    return result if out is None else out
