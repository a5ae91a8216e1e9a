"""Storing a table: one task per block writes a partition, and then the job is committed."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dask_h5dist._dask.map_blocks import map_blocks_then
from dask_h5dist._dask.run import working_on
from dask_h5dist._dask.start import start_table, write_block
from dask_h5dist._dask.table import Table
from dask_h5dist._store.commit import after_commit
from dask_h5dist._store.job import Job
from dask_h5dist._store.locate import Target
from dask_h5dist._store.plans import running
from dask_h5dist._store.transaction import Transaction
from dask_h5dist.errors import ArgumentError, RemoteError, UnsupportedError


def _commit(
    finish: Callable[[Mapping[int, int]], Path], kept: dict[int, int], written: list[int], rows: list[int]
) -> Path:
    """`kept` has the row counts from an earlier try, by block, and `rows` those of the blocks `written`."""
    return finish({**kept, **dict(zip(written, rows, strict=True))})


def _commit_then(commit: Callable[[list[int]], Path], then: Callable[[Path], Any], rows: list[int]) -> Any:
    return then(commit(rows))


def store_table(
    table: Table,
    target: Target,
    *,
    then: Callable[[Path], Any],
    mode: str = "w-",
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    transaction: Transaction | None = None,
    **options: Any,
) -> Any:
    """Store a table. The result is `then(master)`, or a Dask collection that gives it.

    The other options are those of `start_table`.
    """
    job, grids, todo, kept = start_table(
        table,
        target,
        mode=mode,
        compute=compute,
        progress=progress,
        scheduler=scheduler,
        transaction=transaction,
        **options,
    )
    commit = partial(
        _commit, partial(job.finish.add_to, transaction) if transaction else job.finish, kept, todo
    )
    write = partial(
        map_blocks_then,
        "store",
        write_block,
        commit if compute else partial(_commit_then, commit, then),
        grids,
        compute=compute,
        progress=progress,
        scheduler=scheduler,
    )
    if not compute:
        return write()
    try:
        with running(job.finish.job), working_on(job.finish.master):
            return then(write()) if transaction else after_commit(then, _write_or_clean_up(write, job, mode))
    except BaseException as error:
        with suppress(RemoteError):  # The first error says more.
            if transaction:
                job.finish.abandon()
            elif job.finish.committed:
                job.keep_plan()
                error.add_note(f"The change to {job.finish.master} had already been committed.")
        raise


def _write_or_clean_up(write: Callable[[], Path], job: Job, mode: str) -> Path:
    try:
        return write()
    except RemoteError:  # Its notes say whether the job was committed, and we could not ask.
        raise
    except Exception as error:
        # Only tidying is left. Reporting a failure would invite the caller to apply the change twice.
        if job.finish.committed:
            return job.finish({})
        if mode in ("append", "a") and isinstance(error, ArgumentError | UnsupportedError):
            job.finish.abandon()
        job.discard_if_conflicting()
        raise
