"""The calls that were killed to leave the folders in `files/`, which must never be rewritten.

Running this module with version 0.1.0 wrote them. Git keeps no empty folders, hard links, inodes or times,
so they are what a user would have after copying an interrupted job to another disk.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import dask.array as da
import numpy as np
from dask.base import tokenize

import dask_h5dist as h5d

FILES = Path(__file__).parent / "files"
ATTRS = {"title": "interrupted"}
# Three partitions of three rows. Chunks of two rows straddle them.
OLD, OLD_IDS = np.arange(1, 19, dtype="<i4").reshape(9, 2) ** 2, np.arange(100, 109, dtype="<i8")
NEW, NEW_IDS = -OLD[:8], OLD_IDS[:8] + 100
SEED = 7


def store(folder, values, ids, **options):
    # With a name of our own, the source's token does not depend on how NumPy's arrays are hashed.
    source = da.from_array(values, chunks=(3, -1), name=f"{len(values)}-rows")
    return h5d.store(source, folder / "s", ids=ids, attrs=ATTRS, chunks=2, scheduler="sync", **options)


store_old = partial(store, values=OLD, ids=OLD_IDS)
store_new = partial(store, values=NEW, ids=NEW_IDS)


def merge(folder, out, compression):
    options = {"compression": compression, "delete_partitions": True, "scheduler": "sync"}
    return h5d.merge(folder / "s", out and folder / out, **options)


def shuffle(folder, layout):
    return h5d.shuffle(folder / "s", folder / "out", seed=SEED, layout=layout, scheduler="sync")


def sample_token():
    """Differs from `files/token.txt` where Dask makes its tokens in another way than it did."""
    return tokenize({"data": "9-rows", "nested": ("8-rows", ((3, 3, 2), (2,)))})


class State(NamedTuple):
    """`call` is killed after its `count`th rename or removal of a file whose name matches `pattern`."""

    prepare: Callable | None
    call: Callable
    pattern: str
    count: int = 1


append, overwrite = partial(store_new, mode="append"), partial(store_new, mode="w")
store_uncompressed = partial(store_old, compression=None)
PARTITION = "s_0*.h5"
STATES = {
    "unsealed": State(None, store_old, PARTITION, count=2),
    "waiting-append": State(store_old, append, "*.part", count=2),
    "waiting-overwrite": State(store_old, overwrite, "*.part", count=2),
    # The master has been replaced, and one of the new partitions has its usual name.
    "unsettled-append": State(store_old, append, PARTITION),
    "unsettled-overwrite": State(store_old, overwrite, PARTITION),
    "merge-gzip": State(store_uncompressed, partial(merge, out="m.h5", compression="gzip"), PARTITION),
    "merge-gzip-in-place": State(store_old, partial(merge, out=None, compression="keep"), PARTITION),
    "merge-lzf": State(store_old, partial(merge, out="m.h5", compression="lzf"), PARTITION),
    "merge-lzf-in-place": State(store_old, partial(merge, out=None, compression="lzf"), PARTITION),
    "shuffle-store": State(store_old, partial(shuffle, layout="store"), "out_0*.h5"),
    "shuffle-shards": State(store_old, partial(shuffle, layout="shards"), "data-*.h5"),
}


def run_until_killed(name):
    state, folder, seen = STATES[name], FILES / name, []

    def watched(original):
        def step(*paths, **options):
            original(*paths, **options)
            if fnmatch(Path(paths[-1]).name, state.pattern):
                seen.append(paths[-1])
            if len(seen) == state.count:
                os.kill(os.getpid(), signal.SIGKILL)

        return step

    folder.mkdir(parents=True)
    # Temporary names hold a hash of the host's name, which must match no machine that runs the tests.
    with mock.patch("socket.gethostname", return_value="elsewhere.invalid"):
        if state.prepare:
            state.prepare(folder)
        os.rename, os.replace, os.unlink = map(watched, (os.rename, os.replace, os.unlink))
        state.call(folder)


def write():
    for name in STATES:
        child = multiprocessing.get_context("fork").Process(target=run_until_killed, args=(name,))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL, name
    (FILES / "token.txt").write_text(sample_token())


if __name__ == "__main__":
    write()
