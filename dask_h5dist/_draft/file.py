"""The file while it is hidden: laying it out, copying chunks into it in parallel, and giving it its name.

A cluster may run any of these steps again, so each leaves a record in the work folder.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dask_h5dist._dask.run import has_run, run_once
from dask_h5dist._draft.routes import Chunked, Region, Route
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Condition, Version, as_write_error
from dask_h5dist._io.claims import install
from dask_h5dist._io.copying import copy_permissions, require_writable
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader, ScratchWriter
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.urls import is_url
from dask_h5dist._to_hdf5.spills import Spill
from dask_h5dist.errors import ConflictError, WriteError


@dataclass(frozen=True, slots=True)
class Block:
    route: Route
    region: Region


class Written(NamedTuple):
    route: Route
    spill: Spill | None


# Given the file and all blocks, it writes the spills that are not of chunks.
Assign: TypeAlias = Callable[[Path, Sequence[Written]], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Draft:
    path: Path  # The name that it will get.
    work: Path  # The folder that holds it and the spills.
    replaces: Version | None  # What was at `path` when the call began.
    replaces_any: bool  # Whether it may also replace what another writer has put there since.
    caller: str  # The public function, for errors.
    assign: Assign | None

    @property
    def file(self) -> Path:
        # h5netcdf looks at the suffix.
        return self.work / f"draft{self.path.suffix[:20]}"

    @property
    def _places(self) -> Path:
        """For each spill of chunks, a segment with its name and one with the offsets of its chunks."""
        return self.work / "places"

    def _is_published(self) -> bool:
        if storage.exists(self.file):
            return False
        if has_run(self.work.name):
            return True
        raise WriteError(
            f"The draft of {self.path} is gone: this write has ended already, or the worker does not see "
            f"that folder. Call {self.caller} again, with a path that all workers share."
        )

    def write_block(self, block: Block, arrays: dict[str, Any]) -> Written:
        spill = None if self._is_published() else block.route.write(self.file, block.region, arrays)
        return Written(block.route, spill)

    def _reserve_chunks(self, blocks: Sequence[Written], places: ScratchWriter) -> None:
        coded = [(route, spill) for route, spill in blocks if spill and isinstance(route, Chunked)]
        if not coded:
            return
        with LocalWriter(self.file, self.path, existing=True) as writer:
            with NewFile(writer, existing=True) as file:
                dataset_at = cache(lambda name: file.h5[name].id)
                for route, spill in coded:
                    dataset = dataset_at(route.target.name)
                    offsets = [
                        file.reserve(dataset, tuple(cells.start for cells in region), size, mask or 0)
                        for region, size, mask in spill.entries
                    ]
                    places.append(spill.file.name.encode())
                    places.append(np.array(offsets, "<i8").tobytes())
            writer.sync(touch=False)

    def lay_out(self, blocks: Sequence[Written]) -> None:
        """All that needs HDF5 once the blocks are coded. A second run keeps to the spills of the first."""
        if self._is_published() or storage.exists(self._places):
            return
        begun = self.work / "places-begun"
        if storage.exists(begun):
            raise WriteError(f"Laying out {self.path} was interrupted; call {self.caller} again.")
        with as_write_error(self.path):
            with ScratchWriter(begun) as places:
                if self.assign:
                    self.assign(self.file, blocks)
                self._reserve_chunks(blocks, places)
            disk.rename(begun, self._places)

    def copy(self, number: int, _laid_out: object) -> None:
        """Move one spill of chunks to its places, durably."""
        marker = self.work / f"copied-{number}"
        if self._is_published() or storage.exists(marker):
            return
        with as_write_error(self.path):
            try:
                with ScratchReader(self._places) as places:
                    name, offsets = places.read(range(2 * number, 2 * number + 2))
                spill = self.work / bytes(name).decode()
                with (
                    ScratchReader(spill) as chunks,
                    LocalWriter(self.file, self.path, existing=True) as writer,
                ):
                    for offset, chunk in zip(np.frombuffer(offsets, "<i8").tolist(), chunks, strict=True):
                        writer.write([chunk], offset, final=True)
                    writer.sync(touch=False)
            except DamagedScratchError as error:
                raise WriteError(
                    f"A scratch file in {self.work} does not read back; check the disk and write again."
                ) from error
            disk.write_bytes(marker)
            disk.remove(spill)

    def _has_moved(self, unchanged: Condition | None) -> bool:
        if is_url(self.path):
            with suppress(ConflictError):
                storage.copy(self.file, self.path, unchanged)
                storage.abort_uploads(self.path.parent, lambda name: name == self.path.name)
                return True
            return False
        disk.touch(self.file)
        disk.sync(self.file)
        with suppress(FileNotFoundError):
            copy_permissions(self.path, self.file)
        return install(self.file, self.path, unchanged)

    def _install(self) -> None:
        with as_write_error(self.path):
            unchanged = None if self.replaces_any else lambda: storage.version(self.path) == self.replaces
            if not self._has_moved(unchanged):
                disk.remove(self.work)
                raise ConflictError(
                    f"Another writer changed {self.path} first; this write was not kept. Writes to one file "
                    f"must follow each other: compute one before calling {self.caller} for the next."
                )

    def publish(self, _copied: object) -> Path:
        if not self._is_published():
            run_once(self.work.name, self._install)
        disk.remove(self.work)
        remove_abandoned(self.work.parent)
        return self.path


def work_folder(target: Path) -> Path:
    """The name of a hidden folder on the way to `target`, whose parent now exists."""
    storage.make_folder(target.parent)
    return temporary_name(disk.temporary_folder() / "h5dist" if is_url(target) else target)


@contextmanager
def new_draft(
    path: Path, caller: str, *, replaces: Version | None, replaces_any: bool, assign: Assign | None = None
) -> Iterator[Draft]:
    """A draft whose work folder exists. An error removes that; otherwise publishing does, perhaps later."""
    work = work_folder(path)
    try:
        with as_write_error(path):
            if replaces is not None and not is_url(path):
                require_writable(path)
            disk.make_scratch_folder(work)
        yield Draft(
            path=path, work=work, replaces=replaces, replaces_any=replaces_any, caller=caller, assign=assign
        )
    except BaseException:
        disk.remove(work)
        raise
