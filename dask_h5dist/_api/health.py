"""The state of a store's partitions, for `Store.status` and `Store.verify`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_h5dist._api.records import Partition, Problem, Status
from dask_h5dist._dask.run import run_each, working_on
from dask_h5dist._hdf5.index import read_index
from dask_h5dist._hdf5.open import translate_damage
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._io import storage
from dask_h5dist._model.manifest import PartitionId
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Piece
from dask_h5dist._read.flags import row_flags
from dask_h5dist._read.verify import check_structures, count_flags, examine
from dask_h5dist._store.metadata import metadata_of
from dask_h5dist.errors import DamagedError


class _File(NamedTuple):
    partition: Partition
    pieces: tuple[Piece, ...]  # Of every variable in it.


def listed_partitions(master: Master) -> list[PartitionId]:
    """Those of the rows; or if there are no rows, those of the static variables."""
    return master.row_partitions if master.group.row_sets else master.partitions


def _region(master: Master, partition: PartitionId) -> tuple[slice, ...]:
    variables = list(master.group.schema_of(partition.set).variables.values())
    first, extent = variables[0], partition.extent
    cells = first.region(extent)
    if any(v.shape != first.shape or v.axis != first.axis for v in variables):
        dims = first.with_lead("", first.dims)
        cells = cells[: max(map(dims.index, ("", *extent.box))) + 1]
    return tuple(slice(span.start, span.stop) for span in cells)


def _record(master: Master, partition: PartitionId, index: int) -> Partition:
    start, stop, _ = partition.extent
    path, names = master.partition_path(partition), tuple(map(master.full_name, partition.set.variables))
    return Partition(index, start, stop, path, _region(master, partition), names)


def partitions_of(master: Master) -> tuple[Partition, ...]:
    return tuple(
        _record(master, partition, index) for index, partition in enumerate(listed_partitions(master))
    )


def _files(master: Master) -> Iterator[_File]:
    """The listed partitions, then those of static variables and of the groups below."""
    index = 0
    for group in master.groups_within():
        pieces = {
            each.id: list(zip(*map(group.pieces, each.variables), strict=True)) for each in group.group.sets
        }
        for partition in group.partitions:
            yield _File(_record(group, partition, index), pieces[partition.set.id][partition.number])
            index += 1


def status_of(master: Master) -> Status:
    done, pending, damaged = (list[Partition]() for _ in range(3))
    flags, sound, listed = Counter[str](), [], len(listed_partitions(master))
    files = list(_files(master))
    findings = storage.for_each(lambda file: examine(file.pieces, "metadata"), files, master.path)
    for (partition, pieces), finding in zip(files, findings, strict=True):
        if partition.index < listed or not finding.done:
            (damaged if finding.damage else pending if finding.unwritten else done).append(partition)
        if partition.index < len(master.row_partitions) and finding.flags:
            flags.update(finding.flags)
            sound.append(pieces[0])
    if len(master.group.row_sets) > 1 or any(each.grid.splits for each in master.group.row_sets):
        flags = _count_rows(master, sound, [p for p in damaged if p.index < listed])
    return Status(tuple(done), tuple(pending), tuple(damaged), dict(flags))


def _count_rows(master: Master, sound: list[Piece], damaged: list[Partition]) -> Counter[str]:
    """For rows that each lie in several partitions."""
    words, is_known = row_flags(sound, range(master.rows)), np.ones(master.rows, bool)
    for partition in damaged:
        is_known[partition.start : partition.stop] = False
    return Counter(count_flags(words[is_known]))


@fetching
def _check_master(master: Master) -> None:
    path = master.own_file
    remedy = "Restore it" if master.manifest.merged else "Restore it, or mend it with `h5dist repair`"
    with (
        translate_damage(lambda error: f"{path} is damaged: {error}. {remedy}."),
        storage.open_blob(path) as blob,
    ):
        if index := read_index(blob, path):
            check_structures(blob, index)
    for group in master.groups_within():
        metadata_of(group)


def problems_of(master: Master, *, progress: bool | None, scheduler: Any) -> list[Problem]:
    problems, files = [], list(_files(master))
    try:
        _check_master(master)
    except DamagedError as error:
        problems.append(Problem("damaged", master.path, None, start=0, stop=master.rows, message=str(error)))
    check = partial(examine, depth="values")
    with working_on(master.path):
        findings = run_each(
            check, [f.pieces for f in files], "verify", progress=progress, scheduler=scheduler
        )
    for (part, _), finding in zip(files, findings, strict=True):
        problem = partial(Problem, path=part.path, index=part.index, start=part.start, stop=part.stop)
        problems += [problem(kind="damaged", message=text) for text in finding.damage]
        if finding.unwritten:
            text = f"{part.path} (rows {part.start}:{part.stop}) has {finding.unwritten} unwritten rows."
            problems.append(problem(kind="unwritten", message=f"{text} Finish the job."))
    return problems
