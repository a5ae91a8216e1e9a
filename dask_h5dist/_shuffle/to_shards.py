"""Shards as Cerebras Model Zoo reads them. They wait in the scratch folder until all are written."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dask_h5dist._codecs.pipeline import DEFLATE, FLETCHER32, SHUFFLE, Pipeline
from dask_h5dist._inputs.folders import UNFINISHED
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.tempfiles import remove_abandoned
from dask_h5dist._model.chunking import MAX_CHUNK_BYTES
from dask_h5dist._model.dtypes import check_dtype
from dask_h5dist._model.source import Source
from dask_h5dist._shuffle.columns import ShuffleColumn, can_be_chunks, plain_column, ragged_base, row_pipeline
from dask_h5dist._shuffle.gather import OutputFile
from dask_h5dist._shuffle.marks import SHARD_NAME, shard_record
from dask_h5dist._shuffle.outputs import OutputSpec, StartedOutput
from dask_h5dist._shuffle.shard_file import GZIP, Shard
from dask_h5dist._store.locate import absolute
from dask_h5dist.errors import ConflictError, ExistsError, UnsupportedError


def _is_standard(pipeline: Pipeline) -> bool:
    """Whether it is gzip, with no filter that some HDF5 lacks."""
    others = (SHUFFLE, FLETCHER32)
    return [step.id for step in pipeline if step.id not in others] == [DEFLATE]


def _shard_name(index: int, count: int) -> str:
    # Model Zoo sorts the names as text, so all have one width.
    return f"data-{index:0{max(5, len(str(count - 1)))}}.h5"


def _staged(work: Path, index: int) -> Path:
    return work / f"{index}.part"


def _shards_in(folder: Path) -> set[str]:
    """The names of the shards in a folder, which must hold nothing else that would be read as one."""
    names = (
        {name for name in storage.list_folder(folder) if name.endswith(".h5")}
        if storage.is_folder(folder)
        else set()
    )
    if strays := [name for name in names - {UNFINISHED} if not SHARD_NAME.fullmatch(name)]:
        raise ExistsError(
            f"{folder / min(strays)} would be read as one of the shards; move it, or choose another folder."
        )
    return names - {UNFINISHED}


@dataclass(frozen=True, slots=True)
class _ShardCommit:
    folder: Path
    work: Path
    token: str
    count: int

    def __call__(self) -> None:
        folder, warning = self.folder, self.folder / UNFINISHED
        names = [_shard_name(index, self.count) for index in range(self.count)]
        staged = {name: path for n, name in enumerate(names) if storage.exists(path := _staged(self.work, n))}
        for name in set(names).difference(staged):
            if shard_record(folder / name).get("token") != self.token:
                raise ConflictError(
                    f"The shard {name} was written but is not in {self.work}. Every worker must see the same "
                    "file system, and only one shuffle may write to a folder; run the call again."
                )
        surplus = _shards_in(folder).difference(names)
        if not (staged or surplus or storage.exists(warning)):
            return
        text = f"{self.token}\nThese shards are incomplete. Run the same shuffle again.\n"
        storage.put_bytes(warning, text.encode())
        with as_write_error(folder):
            for name in surplus:
                storage.delete(folder / name)
            for name, path in staged.items():
                disk.rename(path, folder / name)
            disk.sync(folder)
            storage.delete(warning)
            disk.sync(folder)
        remove_abandoned(folder)


class ShardOutput:
    plain = True

    def __init__(self, out: Any) -> None:
        self.path = self.folder = absolute(out)
        self.scratch = self.folder / ".shuffling"
        blocker = next(path for path in (self.folder, *self.folder.parents) if storage.is_taken(path))
        if not storage.is_folder(blocker):
            raise ExistsError(f"{blocker} is a file, and shards need a folder; choose another path.")

    def owns(self, path: Path) -> bool:
        return path.parent == self.folder

    def column(self, name: str, source: Source) -> ShuffleColumn:
        column = plain_column(name, source)
        if ragged_base(column.dtype) is None:
            check_dtype(column.dtype, repr(name))
        if not can_be_chunks(column):
            return column
        if column.width > MAX_CHUNK_BYTES:
            raise UnsupportedError(f"A row of {name!r} is over 1 GiB, too much for one chunk; use a store.")
        pipeline = row_pipeline(column, source)
        if _is_standard(pipeline):
            return replace(column, form="chunks", pipeline=pipeline)
        is_sample = name == "data" or (column.shape and column.dtype.kind != "S")
        return replace(column, form="chunks", pipeline=GZIP) if is_sample else column

    def check(self, spec: OutputSpec) -> None:
        names = _shards_in(self.folder)
        if spec.overwrite or storage.exists(self.folder / UNFINISHED):
            return
        tokens = {name: shard_record(self.folder / name).get("token") for name in sorted(names)}
        # Beside shards of this job, an unreadable one is ours too, and is made again.
        ours = {spec.token, None} if spec.token in tokens.values() else set()
        expected = {_shard_name(index, spec.schedule.outputs) for index in range(spec.schedule.outputs)}
        others = [name for name, token in tokens.items() if token not in ours or name not in expected]
        if others and not storage.exists(self.folder / UNFINISHED):  # A peer may have started to commit.
            raise ExistsError(
                f"{self.folder / others[0]} is not from a shuffle of these inputs with these arguments; "
                "choose another folder, or replace the shards with overwrite=True."
            )

    def can_join(self, spec: OutputSpec) -> bool:
        return True

    def begin(self, spec: OutputSpec, *, tidy: bool) -> StartedOutput:
        count, work = spec.schedule.outputs, self.scratch / spec.token
        targets: dict[int, OutputFile] = {}
        resumed = False
        for index in range(count):
            staged, final = _staged(work, index), self.folder / _shard_name(index, count)
            record = {"token": spec.token, "index": index}
            existed = storage.exists(staged) or shard_record(final) == record
            targets[index] = Shard(staged, final, record, spec.extras.attrs, existed)
            resumed |= existed
        return StartedOutput(targets, _ShardCommit(self.folder, work, spec.token, count), resumed)

    def is_finished(self, spec: OutputSpec) -> bool:
        count = spec.schedule.outputs
        names = [_shard_name(index, count) for index in range(count)]
        return (
            _shards_in(self.folder) == set(names)
            and all(shard_record(self.folder / name).get("token") == spec.token for name in names)
            and not storage.exists(self.folder / UNFINISHED)
        )
