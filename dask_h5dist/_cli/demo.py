"""`h5dist demo`."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import connected
from dask_h5dist._cli.output import counted, say, size_text

_SIDE = 512
_BLOCK = 32
_FIRST_TRAIN = 1_700_000_000


def _frames(rows: int) -> Any:
    """Detector images: a pedestal, read noise, and photons around the beam."""
    import numpy as np

    rng = np.random.default_rng(0)
    y, x = np.ogrid[:_SIDE, :_SIDE]
    beam = 2 * np.exp(-np.hypot(y - _SIDE / 2, x - _SIDE / 2) / 90)
    pedestal = rng.normal(1000, 3, beam.shape)
    frames = [pedestal + rng.normal(0, 4, beam.shape) + 30 * rng.poisson(beam) for _ in range(min(rows, 8))]
    return np.array(frames, np.uint16)


def _block(patterns: Any, numbers: Any) -> Any:
    """Frames that each carry their own number, so that the check would notice one out of place."""
    block = patterns[numbers % len(patterns)]
    block[:, 0, 0] = numbers % 2**16
    return block


@contextmanager
def _timed(step: str, size: int, what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    say(f"  {step:<6}{seconds:6.2f} s {size / seconds / 2**20:7,.0f} MiB/s   {what}")


def _check(merged: Path, patterns: Any, ids: Any, peak: int) -> None:
    import h5py
    import numpy as np

    with h5py.File(merged, "r") as file:
        same, highest = np.array_equal(file["trainId"], ids), 0
        for start in range(0, len(ids), _BLOCK):
            expected = _block(patterns, np.arange(start, min(start + _BLOCK, len(ids))))
            same = same and np.array_equal(file["data"][start : start + _BLOCK], expected)
            highest = max(highest, expected.max())
    if not same or peak != highest:
        raise click.ClickException(f"{merged} differs from what was stored. Please report this as a bug.")


def _edit(run: Path, first: Any) -> None:
    """Blank a corner of the first frame, and find it unchanged in the version from before."""
    store, corner = h5d.Store(run), (slice(1, 9), slice(1, 9))
    store.tag("raw")
    store[(0, *corner)] = 0
    old, new = (h5d.read(run, rows=slice(1), version=v)[(0, *corner)] for v in ("raw", None))
    if new.any() or (old != first[corner]).any():
        raise click.ClickException(f"The versions of {run} are mixed up. Please report this as a bug.")
    say("  A region was then blanked in one commit; the tag 'raw' still has the frames as they were.")


def _run(folder: Path, rows: int, client: Any) -> None:
    import dask
    import dask.array as da
    import numpy as np

    patterns, ids = _frames(rows), np.arange(_FIRST_TRAIN, _FIRST_TRAIN + rows, dtype=np.uint64)
    numbers = da.arange(rows, chunks=_BLOCK)
    frames = da.map_blocks(
        _block,
        dask.delayed(patterns),
        numbers,
        new_axis=(1, 2),
        chunks=(numbers.chunks[0], _SIDE, _SIDE),
        meta=patterns[:0],
    )
    size, run, options = frames.nbytes, folder / "run", {"scheduler": client, "progress": False}
    coders = sorted(set(client.run(_warm_up).values()))
    workers = counted(len(client.nthreads()), "worker")
    say(f"{counted(rows, 'frame')} of {_SIDE} x {_SIDE} pixels with train IDs: {size_text(size)}, {workers}")
    say(f"gzip coder: {'; '.join(coders)}")
    with _timed("store", size, f"{counted(frames.numblocks[0], 'partition')} written side by side, gzip"):
        h5d.store(frames, run, ids=ids, dim="trainId", attrs={"detector": "demo"}, **options)
    with _timed("load", size, "the maximum of the lazy array"):
        peak = h5d.load(run).max().compute(scheduler=client)
    with _timed("merge", size, "one file, its chunks copied as they are"):
        merged = h5d.merge(run, folder / "run.h5", **options)
    with _timed("check", size, "read with plain h5py and compared"):
        _check(merged, patterns, ids, peak)
    _edit(run, patterns[0])
    stored = merged.stat().st_size
    say(f"Every frame and train ID came back. The file takes {size_text(stored)}, {size / stored:.1f}x less.")


def _warm_up() -> str:
    """Workers import the package with their first task, which is no part of what is measured."""
    _ = h5d.store
    return h5d.gzip_coder()


@click.command("demo")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--frames", type=click.IntRange(min=1), default=256, show_default=True, help="Each is 512 KiB.")
@click.option("--scheduler", metavar="ADDRESS", help="Work on the Dask cluster at this address.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Local processes.  [default: 2]")
def demo_command(folder: Path | None, frames: int, scheduler: str | None, workers: int | None) -> None:
    """Store, load, merge and check generated frames.

    It needs no input, works on a local cluster and prints what it measured. The store `run` and the merged
    file `run.h5` are kept in DIR; without DIR nothing is left behind.
    """
    if folder is None and scheduler is not None:
        raise click.UsageError("With --scheduler, give a DIR that every worker can see.")
    for name in ("run", "run.h5"):
        if folder and os.path.lexists(folder / name):
            raise h5d.ExistsError(f"{folder / name} exists; remove it, or choose another folder.")
    with ExitStack() as stack:
        place = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="h5dist-demo-")))
        _run(place, frames, stack.enter_context(connected(scheduler, workers or (None if scheduler else 2))))
    if folder:
        say(f"Next, try: h5dist info {folder / 'run'}, and h5dist log {folder / 'run'}")
