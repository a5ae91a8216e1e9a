"""Planning a shuffle: everything that can be refused is refused here, before anything is written."""

import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._hdf5.open import version_of
from dask_h5dist._inputs.discover import Inputs
from dask_h5dist._inputs.flags import marks_in
from dask_h5dist._inputs.inventory import Inventory, take_inventory
from dask_h5dist._inputs.meaning import refuse_mixed_meanings
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Version
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.compatibility import (
    XARRAY_NOTES,
    Description,
    decoding_difference,
    mismatch,
    warn_of_renamed_axes,
)
from dask_h5dist._model.manifest import check_partition_count, digest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import free_name
from dask_h5dist._model.source import Source
from dask_h5dist._model.urls import as_path
from dask_h5dist._model.values import WRITTEN
from dask_h5dist._model.warn import warn
from dask_h5dist._read.reader import read_rows
from dask_h5dist._shuffle.columns import ShuffleColumn
from dask_h5dist._shuffle.extras import copy_parameters, gather_extras
from dask_h5dist._shuffle.gather import CorruptRowError, GatherTask
from dask_h5dist._shuffle.marks import find_training_inputs, make_token
from dask_h5dist._shuffle.outputs import Output, OutputSpec, StartedOutput, text_widths
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.scatter import RelayTask, ScatterTask, Scratch
from dask_h5dist._shuffle.schedule import COPIES, DEFAULT_MEMORY, Passes, Schedule, ScratchFile
from dask_h5dist._shuffle.to_shards import ShardOutput
from dask_h5dist._shuffle.to_store import StoreOutput
from dask_h5dist._store.locate import absolute
from dask_h5dist.errors import ArgumentError

_REVISION = 1  # Of the permutation. The output of another revision is not reused.
_BOOKKEEPING_BYTES = 24  # Per row and copy: its destination and its place in the sorted order.
_FILE_OVERHEAD = 16 << 10


def _finish(
    commit: Callable[[], object], parameters: Path | None, scratch: Path, path: Path, *_: object
) -> Path:
    copy_parameters(parameters, scratch.parent)
    commit()
    disk.remove(scratch)
    return path


@dataclass(frozen=True, slots=True, eq=False)
class ShufflePlan:
    output: Output
    spec: OutputSpec
    scratch: Scratch
    sources: Sequence[Source]  # One for each column.
    versions: Mapping[str, Version]

    def make_scratch(self, *, tidy: bool) -> None:
        """With `tidy`, remove what other jobs, or this one under another memory limit, have left."""
        runs = self.scratch.folder
        disk.make_folder(runs)
        if not tidy:
            return
        for keep in (runs.parent, runs):
            for path in map(keep.parent.joinpath, storage.list_folder(keep.parent)):
                if path != keep and storage.is_folder(path):
                    disk.remove(path)
            remove_abandoned(keep)

    def maker(self, file: ScratchFile) -> ScatterTask | RelayTask:
        """The task that writes a scratch file."""
        if file.step:
            return RelayTask(self.scratch, file)
        sources = [source.narrowed(self.spec.schedule.run(file.stretch)) for source in self.sources]
        paths = {piece.path for source in sources for piece in source.pieces}
        return ScatterTask(
            self.scratch, file.stretch, sources, {path: self.versions[path] for path in sorted(paths)}
        )

    def groups(self, started: StartedOutput, wanted: Collection[int]) -> list[GatherTask]:
        """The tasks that write these outputs."""
        schedule = self.spec.schedule
        shares = ([n for n in schedule.group(index) if n in wanted] for index in range(schedule.groups))
        return [
            GatherTask(self.scratch, index, [(n, started.targets[n]) for n in share])
            for index, share in enumerate(shares)
            if share
        ]

    @contextmanager
    def naming_corrupt_file(self) -> Iterator[None]:
        """On a corrupt row, read it again from its input, so that the error names the file."""
        try:
            yield
        except CorruptRowError as error:
            column, row = error.place
            read_rows(self.sources[column], range(row, row + 1))
            raise

    def finish(self, started: StartedOutput) -> Callable[..., Path]:
        """The last step. It may travel in a task, so it does not hold the plan."""
        output = self.output
        return partial(_finish, started.commit, self.spec.extras.parameters, output.scratch, output.path)


def _refuse_overlap(output: Output, inputs: Inputs, paths: Collection[str]) -> None:
    searched = any(output.folder.is_relative_to(root) for root in inputs.roots)
    # Both a link and the file that it leads to must stay.
    places = (place for path in paths for place in (as_path(path), absolute(path)))
    files = (path for path in places if output.owns(path) or (searched and path.parent == output.folder))
    clash = output.folder if output.folder in inputs.roots else next(files, None)
    if clash:
        raise ArgumentError(
            f"The output {output.path} would replace or mix with the input {clash}; a shuffle never changes "
            "its inputs, so choose a folder of its own."
        )


def _refuse_unlike_stores(inventory: Inventory) -> None:
    """The order of named axes and the zone of times show in neither shapes nor attributes."""
    masters = [entry.master for entry in inventory.entries if entry.master]
    names = [name for name in inventory.sources if all(name in each.schema.variables for each in masters)]

    def shuffled_part(master: Master) -> Description:
        variables = {name: master.schema.variables[name] for name in names}
        ids = master.schema.ids if inventory.ids else None
        return Description(replace(master.schema, variables=variables, statics={}, ids=ids), {}, master.extra)

    stores = [(master.path, shuffled_part(master)) for master in masters]
    for path, part in stores[1:]:
        if problem := mismatch(part, stores[0][1], "join"):
            raise ArgumentError(f"{path} cannot be shuffled with {masters[0].path}: it has {problem}.")
    first, files = inventory.entries[0], [entry for entry in inventory.entries if not entry.master]
    notes = first.extra.get(XARRAY_NOTES, {}) if files else {}
    for name in inventory.sources:  # The output decodes the rows of ordinary files as the first store does.
        if problem := decoding_difference(notes.get(name, {}), {}):
            raise ArgumentError(
                f"{files[0].path} cannot be shuffled with {first.path}: it has {name!r} with {problem}."
            )
    warn_of_renamed_axes((path, part.schema) for path, part in stores)


def _flags_column(inventory: Inventory, source: Source) -> ShuffleColumn | None:
    """A column for the flags, if any row has another flag than the default."""
    if not (words := marks_in(source)):
        return None
    width = max(len(word.encode()) for word in {WRITTEN, *words})
    name = free_name("flags", {name.split("/")[0] for name in inventory.sources})
    return ShuffleColumn(name, np.dtype(f"S{width}"), (), "flags")


def _cell_bytes_per_row(columns: Sequence[ShuffleColumn], sources: Sequence[Source]) -> int:
    """An upper bound on the mean bytes in a row of ragged arrays and of strings that are not compressed."""
    pieces = {
        piece.path: piece
        for column, source in zip(columns, sources, strict=True)
        if column.form == "cells"
        for piece in source.pieces
    }
    by_slab: Counter[int] = Counter()  # A row of a grid lies in several files.
    for path, piece in pieces.items():
        with suppress(OSError):  # Reading it will say what is wrong.
            rows = max(1, piece.shape[piece.spec.lead_axis])
            by_slab[piece.start] += max(0, storage.size(path) - _FILE_OVERHEAD) // rows
    return max(by_slab.values(), default=0)


def _schedule(
    columns: Sequence[ShuffleColumn],
    sources: Sequence[Source],
    partitions: int | None,
    memory: int | None,
    widths: Mapping[str, list[int]],
) -> tuple[Schedule, Passes]:
    rows, files = sources[0].shape[0], max(1, len(sources[0].pieces))
    outputs = min(files, rows) if partitions is None else partitions
    if outputs > rows:
        raise ArgumentError(f"{outputs} outputs cannot be filled with {rows} rows; ask for at most {rows}.")
    check_partition_count(outputs)
    fixed = _BOOKKEEPING_BYTES + sum(column.row_memory for column in columns)
    if memory is not None and memory < COPIES * fixed:
        raise ArgumentError(
            f"memory_limit={memory:,} bytes is too little for one row; it needs {COPIES * fixed:,}."
        )
    padded = sum(column.width * max(widths.get(column.name, [0])) for column in columns)
    slabs = max(1, len({piece.start for piece in sources[0].pieces}))
    row_bytes = fixed + padded + _cell_bytes_per_row(columns, sources)
    schedule = Schedule.fitting(rows, slabs, outputs, row_bytes, memory or DEFAULT_MEMORY)
    return schedule, Passes.fitting(schedule, row_bytes)


def _open_output(out: Any, layout: str, compression: Any, first: Master | None) -> Output:
    if layout == "shards":
        if compression not in ("keep", "gzip"):
            raise ArgumentError(f"compression={compression!r}; shards are always 'gzip'.")
        return ShardOutput(out)
    if layout != "store":
        raise ArgumentError(f"layout={layout!r}; expected 'store' or 'shards'.")
    if compression == "keep":
        compression = first.schema.compression if first else "gzip"
    return StoreOutput(out, parse_compression(compression))


@remembering()
def plan_shuffle(
    given: Any,
    out: Any,
    *,
    seed: int,
    partitions: int | None,
    layout: str,
    memory: int | None,
    names: Sequence[str] | None,
    compression: Any,
    overwrite: bool,
) -> ShufflePlan:
    inputs = find_training_inputs(given, _open_output(out, layout, compression, None).folder)
    first = inputs.containers[0].locate(names[0] if names else "")[0]
    output = _open_output(out, layout, compression, first.master)
    # Taken before the contents are read, so that no change in between goes unnoticed.
    versions = {str(entry.path): version_of(str(entry.path), lasting=True) for entry in inputs.containers}
    _refuse_overlap(output, inputs, versions)
    inventory = take_inventory(inputs.containers, names, warn=False, with_added=True)
    if not inventory.rows:
        raise ArgumentError(f"{inputs.containers[0].path} and any other inputs have no rows to shuffle.")
    flagged = inventory.flags()
    pieces = [piece for source in (*inventory.sources.values(), flagged) for piece in source.pieces]
    specs = dict.fromkeys(piece.spec for piece in pieces)
    needed = [path for dataset in specs for path, _ in dataset.needs]
    paths = dict.fromkeys([*(piece.path for piece in pieces), *needed])
    further = {path: version_of(path, lasting=True) for path in paths if path not in versions}
    _refuse_overlap(output, inputs, further)
    versions |= further

    shuffled = {n: s for n, s in inventory.sources.items() if output.plain or n != inventory.ids}
    if not shuffled:
        what = f"variables={names} names" if names else f"{first.path} has"
        raise ArgumentError(f"{what} only the IDs; a store needs a variable too.")
    columns = [output.column(name, source) for name, source in shuffled.items()]
    sources = list(shuffled.values())
    if flags := _flags_column(inventory, flagged):
        columns, sources = [*columns, flags], [*sources, flagged]
    schedule, passes = _schedule(columns, sources, partitions, memory, text_widths(inventory))
    extras = gather_extras(inputs, inventory, output.folder, plain=output.plain)
    refuse_mixed_meanings(inventory.entries, list(inventory.sources))
    _refuse_unlike_stores(inventory)

    input_folders = {*inputs.roots, *(entry.path.parent for entry in inputs.containers)}
    datasets = [posixpath.join(inventory.group, name) for name in shuffled]
    identity = digest(
        _REVISION, seed, layout, compression, schedule.outputs, datasets, list(versions.items())
    )
    token = make_token(identity, nested=not input_folders.isdisjoint(output.folder.parents))
    permutation = Permutation(inventory.rows, (seed,))
    spec = OutputSpec(
        token=token,
        inventory=inventory,
        extras=extras,
        columns=columns,
        permutation=permutation,
        schedule=schedule,
        overwrite=overwrite,
    )
    output.check(spec)
    for message in extras.warnings:
        warn(message)
    folder = output.scratch / token / (digest(schedule, passes) if passes.last else digest(schedule))
    scratch = Scratch(folder, schedule, permutation, columns, passes)
    return ShufflePlan(output, spec, scratch, sources, versions)
