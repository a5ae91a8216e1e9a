"""Reading with several processes into shared memory.

The readers are fresh interpreters. A fork is not safe beside threads, and `multiprocessing` would import
the caller's script again.
"""

import mmap
import pickle
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import pairwise

import numpy as np

from dask_h5dist._codecs.buffers import address
from dask_h5dist._hdf5.open import version_of
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import Selection
from dask_h5dist._model.source import Source
from dask_h5dist._read.reader import AllowUnwritten, read_source
from dask_h5dist._read.shared_memory import memory_of, shared_array
from dask_h5dist.errors import H5DistError

# A child leaves the package's `__init__` unrun, since importing xarray would more than double its start.
_CHILD = f"""
import importlib.util, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
sys.modules["dask_h5dist"] = importlib.util.module_from_spec(importlib.util.find_spec("dask_h5dist"))
importlib.import_module("{__name__}").serve()
"""


def _split(source: Source, selection: Selection, count: int) -> list[tuple[slice, ...]]:
    """Keys that split the result along its first long axis, on chunk boundaries where that is easy."""
    shape = selection.shape
    axis = next(position for position, size in enumerate(shape) if size > 1)
    step = source.chunks[selection.kept[axis]] if source.chunks else 1
    step = step if step * count <= shape[axis] else 1
    edges = sorted({shape[axis] * n // count // step * step for n in range(count)} | {shape[axis]})
    return [(*[slice(None)] * axis, slice(start, stop)) for start, stop in pairwise(edges)]


def read_in_processes(
    source: Source,
    selection: Selection,
    filling: AllowUnwritten | None,
    out: Array | None,
    processes: int,
    threads: int,
) -> Array:
    target = out if out is not None and memory_of(out) else shared_array(selection.shape, source.dtype)
    memory = memory_of(target)
    assert memory is not None
    for path in {piece.path for piece in source.pieces}:
        version_of(path)  # Flushes what this process has written and the others could not see.
    origin = address(np.frombuffer(memory, np.uint8))
    mine, *others = _split(source, selection, processes)
    with ExitStack() as stack:
        children = []
        for _ in others:
            command, pipe = [sys.executable, "-P", "-c", _CHILD], subprocess.PIPE
            child = stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[memory.descriptor])
            )
            stack.callback(child.kill)
            children.append(child)
        for child, key in zip(children, others, strict=True):
            part, view = selection.select(key), target[key]
            place = (memory.descriptor, view.shape, view.dtype, address(view) - origin, view.strides)
            request = (source.narrowed(part.indices[0]), part, filling, threads, place)
            assert child.stdin is not None
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(pickle.dumps(sys.path) + pickle.dumps(request))
        read_source(source, selection.select(mine), out=target[mine], filling=filling, threads=threads)
        for child, key in zip(children, others, strict=True):
            assert child.stdout is not None
            child.stdout.read()
            if child.wait():
                # Reading its share here either raises the true error, or succeeds where only this
                # process can: with a filter that it registered, or a file that it has open for writing.
                read_source(source, selection.select(key), out=target[key], filling=filling, threads=threads)
    if out is not None and out is not target:
        out[...] = target
    return target


def serve() -> None:
    """The main function of a child process: read one request from stdin into the shared memory."""
    source, selection, filling, threads, (descriptor, shape, dtype, offset, strides) = pickle.load(
        sys.stdin.buffer
    )
    out = np.ndarray(shape, dtype, mmap.mmap(descriptor, 0), offset, strides)
    try:
        read_source(source, selection, out=out, filling=filling, threads=threads)
    except H5DistError:
        sys.exit(1)
