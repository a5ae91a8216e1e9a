"""A store as the output of a shuffle. It is started, resumed and replaced as by any other job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dask_h5dist._codecs.pipeline import DEFLATE, Pipeline, pipeline_for, same_coding
from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._io import storage
from dask_h5dist._io.storage import is_abandoned
from dask_h5dist._model import design
from dask_h5dist._model.dtypes import check_dtype, declared_dtype
from dask_h5dist._model.encoding import Preferences
from dask_h5dist._model.grid import lengths_of
from dask_h5dist._model.manifest import VariableSet
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import DEFAULT_DIM, check_name, free_name
from dask_h5dist._model.plan import SetPlan, one_set
from dask_h5dist._model.selection import as_key
from dask_h5dist._model.source import Source
from dask_h5dist._read.reader import read_source
from dask_h5dist._read.verify import examine
from dask_h5dist._read.view import View
from dask_h5dist._shuffle.columns import ShuffleColumn, can_be_chunks, plain_column, row_pipeline
from dask_h5dist._shuffle.gather import Buckets, OutputFile
from dask_h5dist._shuffle.marks import is_shuffle
from dask_h5dist._shuffle.outputs import OutputSpec, StartedOutput, text_widths
from dask_h5dist._store.adding import GroupState, for_rewrite
from dask_h5dist._store.job import Request
from dask_h5dist._store.locate import absolute, destination
from dask_h5dist._store.master import current_master
from dask_h5dist._store.metadata import StoreMetadata
from dask_h5dist._store.partition import Precoded
from dask_h5dist._store.plans import waiting_plans
from dask_h5dist._store.slots import PartitionWriter
from dask_h5dist._store.start import start_job
from dask_h5dist.errors import ExistsError


@dataclass(frozen=True, slots=True, eq=False)
class _OutputPartition:
    slot: PartitionWriter
    existed: bool  # Whether an earlier attempt has left a file for it.

    def is_written(self) -> bool:
        if self.existed:  # Its owner may be about to replace it.
            return self.is_valid()
        return stamp_of(self.slot.path).get("tag") == self.slot.header.tag

    def is_valid(self) -> bool:
        return storage.exists(self.slot.path) and examine(self.slot.pieces(), "checksums").done

    def write(self, buckets: Buckets, rows: range) -> None:
        schema, flags = self.slot.header.schema, None
        blocks: dict[str, Any] = {}
        for number, column in enumerate(buckets.columns):
            if column.form == "flags":
                flags = buckets.values(number, rows)
                continue
            chunks = schema.variables[column.name].chunks
            if (column.form == "chunks" or can_be_chunks(column)) and len(rows) >= chunks[0]:
                pipeline = _pipeline(column, schema.compression)
                blocks[column.name] = Precoded(buckets.coded(number, rows, chunks, pipeline), pipeline)
            else:
                blocks[column.name] = buckets.values(number, rows)
        self.slot.write(blocks, flags=flags)


def _copy_statics(slot: PartitionWriter, views: Mapping[str, View]) -> None:
    if not _OutputPartition(slot, existed=True).is_valid():
        slot.write({name: view.read() for name, view in views.items()})


def _static_sets(spec: OutputSpec) -> list[VariableSet]:
    """The sets of the first input that hold large static variables, with those that the output keeps."""
    master = spec.inventory.entries[0].master
    sets = [
        replace(each, variables=[name for name in each.variables if name in spec.extras.statics])
        for each in (master.group.sets if master else ())
    ]
    return [each for each in sets if each.variables]


def _static_views(spec: OutputSpec) -> Iterator[dict[str, View]]:
    """What each partition of the static sets holds, in the order of the job's blocks."""
    for each in _static_sets(spec):
        whole = {name: View.of(spec.extras.statics[name]) for name in each.variables}
        for number in range(each.grid.count):
            yield {name: _view_of_piece(view, number) for name, view in whole.items()}


def _view_of_piece(view: View, number: int) -> View:
    piece = view.source.pieces[number]
    region = piece.box.region if piece.box else (piece.rows,)
    return view.select(tuple(map(as_key, region))).narrowed()


def _pipeline(column: ShuffleColumn, compression: str | None) -> Pipeline:
    """The store's own; but gzip rows need no byte shuffle, since readers go by each file's pipeline."""
    if compression == "gzip" and [step.id for step in column.pipeline] == [DEFLATE]:
        return column.pipeline
    return pipeline_for(compression, column.dtype.itemsize)


def _keeps_chunks(column: ShuffleColumn, compression: str | None) -> bool:
    return same_coding(column.pipeline, _pipeline(column, compression))


def _request(spec: OutputSpec, compression: str | None) -> Request:
    inventory, extras = spec.inventory, spec.extras
    first = inventory.entries[0]
    first_schema = first.master.schema if first.master else None
    columns = [column for column in spec.columns if column.form != "flags"]
    dims = (
        {name: v.dims for name, v in {**first_schema.variables, **first_schema.statics}.items()}
        if first_schema
        else {}
    )
    if first_schema:
        # Another tool has added these to a merged file.
        for name in {column.name for column in columns} - dims.keys():
            scales = first.scale_names(name)[1:]
            if all(scales):
                dims[name] = tuple(filter(None, scales))
    names = {column.name.split("/")[0] for column in columns}
    lengths = [len(spec.schedule.output(index)) for index in range(spec.schedule.outputs)]
    ids = None
    if inventory.ids:
        ids = read_source(inventory.sources[inventory.ids])[spec.permutation.sources(range(inventory.rows))]
    dim = inventory.ids or free_name(first_schema.dim if first_schema else DEFAULT_DIM, names)
    sets = one_set(dim, [column.name for column in columns], lengths)
    sets += [
        SetPlan(
            dim=each.dim,
            variables=each.variables,
            lengths=[*lengths_of(each.grid.bounds)],
            splits=each.grid.splits,
        )
        for each in _static_sets(spec)
    ]
    schema = design.design_schema(
        {c.name: design.Column(declared_dtype(c.dtype), c.shape, dims.get(c.name)) for c in columns},
        sets=sets,
        dim=dim,
        compression=compression,
        chunks={column.name: 1 for column in columns if _keeps_chunks(column, compression)} or None,
        ids=inventory.sources[inventory.ids].dtype if inventory.ids else None,
        statics={n: design.Column(v.dtype, v.shape, dims.get(n)) for n, v in extras.statics.items()},
        fillvalue={
            c.name: variable.fillvalue
            for c in columns
            if first_schema and (variable := first_schema.variables.get(c.name)) and variable.dtype == c.dtype
        },
        preferences={
            name: Preferences(text_width=max(widths))
            for name, widths in text_widths(inventory).items()
            if all(widths)
        },
    )
    large = {name for each in sets for name in each.variables}
    small = {name: read_source(source) for name, source in extras.statics.items() if name not in large}
    metadata, extra = StoreMetadata(extras.attrs, ids, small), first.extra
    if first.master:
        kept = for_rewrite(GroupState(first.master.group, metadata), [*schema.variables, *schema.statics])
        metadata, extra = kept.metadata, kept.group.extra
    return Request(schema, sets, metadata, spec.token, extra)


class StoreOutput:
    plain = False

    def __init__(self, out: Any, compression: str | None) -> None:
        self._given = absolute(out)
        self._master, self._template, _ = destination(self._given)
        self._compression, self.folder = compression, self._master.parent
        self.path = self.folder if self._given == self.folder else self._master
        self.scratch = self._master.with_name(f".{self._master.name}.shuffling")

    def owns(self, path: Path) -> bool:
        return path == self._master or (
            path.parent == self.folder and self._template.is_usual_name(path.name)
        )

    def column(self, name: str, source: Source) -> ShuffleColumn:
        column = plain_column(check_name(name, "A dataset"), source)
        check_dtype(column.dtype, repr(name))
        # Even rows that must be coded anew stay compressed until the last pass.
        pipeline = row_pipeline(column, source)
        return replace(column, form="chunks", pipeline=pipeline) if pipeline else column

    def _plans(self, spec: OutputSpec, old: Master | None) -> list[Path]:
        """The plans left by earlier attempts of this job to replace the store."""
        return [path for path, plan in waiting_plans(self._master, old) if plan.token == spec.token]

    def check(self, spec: OutputSpec) -> None:
        old = current_master(self._master)
        if spec.overwrite or old is None or old.group.token == spec.token:
            return
        if old.manifest.sealed or not is_shuffle(old.group.token):
            raise ExistsError(
                f"The store {self._master} is not a shuffle of these inputs with these arguments; "
                "choose another path, or replace it with overwrite=True."
            )

    def can_join(self, spec: OutputSpec) -> bool:
        old = current_master(self._master)
        live = [path for path in self._plans(spec, old) if not is_abandoned(path)]
        return bool(live or (old and old.group.token == spec.token))

    def begin(self, spec: OutputSpec, *, tidy: bool) -> StartedOutput:
        old = current_master(self._master)
        ours = bool(old and old.group.token == spec.token)
        # A resume would accept the partitions of any job of the same shape, so the token is checked here.
        mode = "resume" if ours or self._plans(spec, old) else "w" if old or spec.overwrite else "w-"
        job = start_job(self._given, mode, _request(spec, self._compression), tidy=tidy)
        count = spec.schedule.outputs
        targets: dict[int, OutputFile] = {
            block: _OutputPartition(slot, job.resumed and storage.exists(slot.path))
            for block, slot in job.slots.items()
            if block < count
        }
        copies = [
            partial(_copy_statics, job.slots[block], views)
            for block, views in enumerate(_static_views(spec), count)
            if block in job.slots
        ]
        return StartedOutput(targets, partial(job.finish, {}), job.resumed, copies)

    def is_finished(self, spec: OutputSpec) -> bool:
        old = current_master(self._master)
        if old is None or old.group.token != spec.token:
            return False
        finalized = old.manifest.sealed and old.manifest.retired is None
        return finalized and all(storage.exists(old.partition_path(each)) for each in old.partitions)
