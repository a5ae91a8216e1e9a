"""The state of a store's partitions, for `Store.status` and `Store.verify`."""

from collections import Counter
from functools import partial
from typing import Any

from dask_h5dist._api.records import Partition, Problem, Status
from dask_h5dist._dask.run import run_each
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Piece
from dask_h5dist._read.verify import examine
from dask_h5dist._store.metadata import metadata_of
from dask_h5dist.errors import DamagedError


def partitions_of(master: Master) -> tuple[Partition, ...]:
    bounds = master.manifest.bounds
    return tuple(
        Partition(i, bounds[i], bounds[i + 1], master.partition_path(i)) for i in range(master.count)
    )


def _pieces_by_partition(master: Master) -> list[tuple[Piece, ...]]:
    return list(zip(*map(master.pieces, master.manifest.schema.variables), strict=True))


def status_of(master: Master) -> Status:
    # Threads would not help, since h5py holds its lock for all of this.
    findings = [examine(pieces, "metadata") for pieces in _pieces_by_partition(master)]
    done, pending, damaged = (list[Partition]() for _ in range(3))
    flags = Counter[str]()
    for partition, finding in zip(partitions_of(master), findings, strict=True):
        (damaged if finding.damage else pending if finding.unwritten else done).append(partition)
        flags.update(finding.flags)
    return Status(tuple(done), tuple(pending), tuple(damaged), dict(flags))


def problems_of(master: Master, *, progress: bool | None, scheduler: Any) -> list[Problem]:
    problems = []
    try:
        metadata_of(master)
    except DamagedError as error:
        problems.append(
            Problem("damaged", master.path, None, start=0, stop=master.manifest.rows, message=str(error))
        )
    check = partial(examine, depth="values")
    findings = run_each(check, _pieces_by_partition(master), "verify", progress=progress, scheduler=scheduler)
    for part, finding in zip(partitions_of(master), findings, strict=True):
        problem = partial(Problem, path=part.path, index=part.index, start=part.start, stop=part.stop)
        problems += [problem(kind="damaged", message=text) for text in finding.damage]
        if finding.unwritten:
            text = f"{part.path} (rows {part.start}:{part.stop}) has {finding.unwritten} unwritten rows."
            problems.append(problem(kind="unwritten", message=f"{text} Finish the job."))
    return problems
