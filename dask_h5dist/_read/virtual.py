"""Other tools' virtual datasets, resolved to their sources so that a lost one raises."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dask_h5dist._hdf5.flags import has_flags
from dask_h5dist._hdf5.layout import Layout, describe_dataset
from dask_h5dist._hdf5.links import locate_node, raw_files, referenced_file
from dask_h5dist._hdf5.open import open_ordinary, versions_of
from dask_h5dist._hdf5.remote import despite_misses, refuse_growing
from dask_h5dist._io import storage
from dask_h5dist._io.base import Expect
from dask_h5dist._io.system import open_file_limit
from dask_h5dist._io.visit import end_pass_if_missed
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.selection import Index, as_array
from dask_h5dist._model.source import Box, DatasetSpec, Piece, Source
from dask_h5dist._model.urls import is_url
from dask_h5dist.errors import DamagedError, FormatError

_MAX_DEPTH = 8
_UNLIMITED = h5py.h5s.UNLIMITED


class _Origin(NamedTuple):
    """A dataset that a virtual dataset maps to."""

    path: Path
    name: str
    layout: Layout
    flagged: bool  # Whether skerch's flags lie beside it.


class _Mapping(NamedTuple):
    origin: _Origin
    region: tuple[Index, ...] | None  # None where a selection is not a product of its axes.
    mapped: tuple[Index, ...] | None


def _cells(space: Any, shape: tuple[int, ...]) -> tuple[Index, ...] | None:
    """A selection as positions on each axis. Unlimited ones end with `shape`."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return tuple(map(range, shape))
    if space.get_select_type() == h5py.h5s.SEL_NONE:
        return tuple(range(0) for _ in shape)
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    slab = space.get_regular_hyperslab()
    if len(slab[0]) != len(shape):
        return None
    axes: list[Index] = []
    for start, stride, count, block, size in zip(*slab, shape, strict=True):
        unlimited = _UNLIMITED in (count, block)
        if count == 1 or stride == block:
            axes.append(range(start, size if unlimited else start + count * block))
        elif block == 1:
            axes.append(range(start, size if unlimited else start + count * stride, stride))
        else:
            firsts = np.arange(start, size if unlimited else start + count * stride, stride)
            cells = (firsts[:, None] + np.arange(block)).ravel()
            axes.append(cells[cells < size] if unlimited else cells)
    return tuple(axes)


def _unlimited_axis(space: Any) -> int | None:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    _, _, counts, blocks = space.get_regular_hyperslab()
    return next(
        (axis for axis, pair in enumerate(zip(counts, blocks, strict=True)) if _UNLIMITED in pair), None
    )


def _numbered(text: str, number: object) -> str:
    return re.sub("%[%b]", lambda match: "%" if match[0] == "%%" else str(number), text)


class _Resolver:
    def __init__(self) -> None:
        self.origins: dict[tuple[Path, str], _Origin] = {}
        self.files: list[Path] = []

    def origin(self, home: Path, file_name: str, name: str, depth: int) -> _Origin:
        path = home if file_name == "." else referenced_file(home, file_name, "HDF5_VDS_PREFIX")
        if (path, name) not in self.origins:
            lost = f"a source of a virtual dataset in {home}, is missing. Restore it."
            if not storage.is_file(path):
                raise DamagedError(f"{path}, {lost}")
            place, inner = locate_node(path, name)
            with open_ordinary(place) as file:
                dataset = file.get(inner)
                if not isinstance(dataset, h5py.Dataset):
                    raise DamagedError(f"{name!r} in {path}, {lost}")
                refuse_growing(file, dataset)
                if dataset.is_virtual:
                    self.mappings(place, dataset, depth + 1)
                self.files += [place, *raw_files(place, dataset.id)]
                flagged = inner == "data" and has_flags(file) and len(file["flags"]) == 1
                self.origins[path, name] = _Origin(place, inner, describe_dataset(dataset.id), flagged)
        return self.origins[path, name]

    def mappings(self, home: Path, dataset: Any, depth: int = 0) -> list[_Mapping]:
        if depth > _MAX_DEPTH:
            raise FormatError(f"Virtual datasets in {home} nest over {_MAX_DEPTH} deep, or in a circle.")
        # Read before asking for the shape, which makes HDF5 clip the selections of unlimited mappings.
        properties = dataset.id.get_create_plist()
        found: list[_Mapping] = []
        if is_url(home):
            self._fetch_origins(home, properties, depth)
        for index in range(properties.get_virtual_count()):
            space = properties.get_virtual_vspace(index)
            if space.get_select_type() == h5py.h5s.SEL_NONE:
                continue
            names = properties.get_virtual_filename(index), properties.get_virtual_dsetname(index)
            src_space = properties.get_virtual_srcspace(index)
            if any("%b" in name.replace("%%", "") for name in names):
                found += self._series(home, dataset.shape, names, space, src_space, depth)
                continue
            origin = self.origin(home, _numbered(names[0], 0), _numbered(names[1], 0), depth)
            region, cells = _cells(space, dataset.shape), _cells(src_space, origin.layout.shape)
            axis, source_axis = _unlimited_axis(space), _unlimited_axis(src_space)
            if region and cells and axis is not None and source_axis is not None:
                # A growing source may be shorter than its siblings; HDF5 fills the rest, and so do we.
                length = min(len(region[axis]), len(cells[source_axis]))
                region = (*region[:axis], region[axis][:length], *region[axis + 1 :])
                cells = (*cells[:source_axis], cells[source_axis][:length], *cells[source_axis + 1 :])
            found.append(_checked(home, _Mapping(origin, region, cells)))
        return found

    def _fetch_origins(self, home: Path, properties: Any, depth: int) -> None:
        """Look at all remote sources in the same round trips."""
        names = dict.fromkeys(
            (
                _numbered(properties.get_virtual_filename(n), 0),
                _numbered(properties.get_virtual_dsetname(n), 0),
            )
            for n in range(properties.get_virtual_count())
            if properties.get_virtual_vspace(n).get_select_type() != h5py.h5s.SEL_NONE
        )
        storage.foresee({referenced_file(home, file, "") for file, _ in names if file != "."}, Expect.HDF5)
        for file_name, name in names:
            with despite_misses():
                self.origin(home, file_name, name, depth)
        end_pass_if_missed()

    def _series(
        self, home: Path, shape: tuple[int, ...], names: Sequence[str], space: Any, src_space: Any, depth: int
    ) -> Iterator[_Mapping]:
        """A mapping with a file per block, numbered through `%b`."""
        axis, region = _unlimited_axis(space), _cells(space, shape)
        assert axis is not None and region is not None
        start, stride, _, block = (values[axis] for values in space.get_regular_hyperslab())
        for number in itertools.count():
            file_name, name = (_numbered(text, number) for text in names)
            first = start + number * stride
            if first >= shape[axis]:
                _refuse_gap(home, names[0], number)
                return
            origin = self.origin(home, file_name, name, depth)
            cells = (*region[:axis], range(first, first + block), *region[axis + 1 :])
            yield _checked(home, _Mapping(origin, cells, _cells(src_space, origin.layout.shape)))


def _refuse_gap(home: Path, pattern: str, count: int) -> None:
    """HDF5 ends a numbered series at its first absent file, which would hide the later ones."""
    path = home.parent / _numbered(pattern, "\n")
    if "\n" in path.name and storage.is_folder(path.parent):
        series = re.compile("([0-9]+)".join(map(re.escape, path.name.split("\n"))))
        later = [
            name
            for name in storage.list_folder(path.parent)
            if (m := series.fullmatch(name)) and int(m[1]) > count
        ]
        if later and not storage.exists(absent := home.parent / _numbered(pattern, count)):
            raise DamagedError(f"{absent}, a source of a virtual dataset in {home}, is missing. Restore it.")


def _checked(home: Path, mapping: _Mapping) -> _Mapping:
    origin, region, mapped = mapping
    if region is not None and mapped is not None:
        inside = all(
            not len(cells) or cells[-1] < n for cells, n in zip(mapped, origin.layout.shape, strict=True)
        )
        if not inside or math.prod(map(len, region)) != math.prod(map(len, mapped)):
            raise DamagedError(
                f"{origin.name!r} in {origin.path} has shape {origin.layout.shape}, which does not fit its "
                f"place in a virtual dataset of {home}. Restore the file."
            )
    return mapping


def _is_simple(mapping: _Mapping, dtype: DType) -> bool:
    origin, region, mapped = mapping
    if region is None or mapped is None or not region or not mapped:
        return False
    found = origin.layout.dtype
    # HDF5 clamps where NumPy wraps, so only casts that change nothing are ours to make.
    castable = found == dtype or (found.kind in "iuf" and dtype.kind in "iuf" and np.can_cast(found, dtype))
    return castable and [len(c) for c in region if len(c) != 1] == [len(c) for c in mapped if len(c) != 1]


def _is_rows(
    region: tuple[Index, ...], mapped: tuple[Index, ...], shape: tuple[int, ...], whole: tuple[int, ...]
) -> bool:
    ranges = all(isinstance(cells, range) and cells.step == 1 for cells in (*region, *mapped))
    sizes = list(map(len, region))
    return ranges and sizes == list(map(len, mapped)) and tuple(sizes[1:]) == shape[1:] == whole[1:]


def _overlap(regions: list[tuple[Index, ...]]) -> bool:
    """Whether two regions may share a cell. Too many to compare count as overlapping."""
    regions = sorted(regions, key=lambda region: int(region[0][0]))
    comparisons_left = 20 * len(regions) + 10_000
    for position, one in enumerate(regions):
        for later in range(position + 1, len(regions)):
            other = regions[later]
            if other[0][0] > one[0][-1]:
                break
            comparisons_left -= 1
            if comparisons_left < 0:
                return True
            pairs = list(zip(one, other, strict=True))
            near = all(a[0] <= b[-1] and b[0] <= a[-1] for a, b in pairs)
            if near and all(np.isin(as_array(a), as_array(b)).any() for a, b in pairs):
                return True
    return False


def check_sources(path: Path, dataset: Any, needs: tuple[tuple[str, object], ...]) -> None:
    """Raise where HDF5, reading this virtual dataset itself, would silently give fill values."""
    if not needs or versions_of(name for name, _ in needs) != needs:
        _Resolver().mappings(path, dataset)
    files = len(needs)
    if files > open_file_limit() // 2 > 0:
        raise FormatError(
            f"Only HDF5 can read {dataset.name!r} in {path}, and it would need {files} files open at once, "
            "or silently give fill values; raise the limit with `ulimit -n`."
        )


def virtual_source(path: Path, name: str, file: Any) -> Source:
    """The virtual dataset `name` of an open file."""
    dataset, resolver = file[name], _Resolver()
    mappings = resolver.mappings(path, dataset)
    needs = versions_of(resolver.files)
    shape, dtype = describe_dataset(dataset.id).shape, dataset.dtype.base
    if dataset.dtype.subdtype or not all(_is_simple(mapping, dtype) for mapping in mappings) or not shape:
        piece = Piece(str(path), DatasetSpec(name, dtype, needs=needs), shape, 0, shape[0] if shape else 1)
        return Source(shape, dtype, [piece])
    flagged = name == "data" and has_flags(file)  # The layout of skerch up to 0.11.
    placed = [
        (origin, region, mapped)
        for origin, region, mapped in mappings
        if region and mapped and all(map(len, region))
    ]
    overlaps = _overlap([region for _, region, _ in placed])
    as_rows = (
        not overlaps and not flagged and all(_is_rows(r, w, shape, o.layout.shape) for o, r, w in placed)
    )
    pieces = []
    for origin, region, mapped in placed:
        flags = "flags" if flagged and origin.flagged else None
        spec = DatasetSpec(
            origin.name, origin.layout.dtype, flags=flags, needs=needs if origin.layout.by_path else ()
        )
        start, stop, box = (
            int(region[0][0]),
            int(region[0][-1]) + 1,
            None if as_rows else Box(region, mapped),
        )
        pieces.append(
            Piece(str(origin.path), spec, origin.layout.shape, start, stop, int(mapped[0][0]), box=box)
        )
    if as_rows:
        pieces.sort(key=lambda piece: piece.start)
    covered = not overlaps and sum(math.prod(map(len, region)) for _, region, _ in placed) == math.prod(shape)
    fill: Array = np.empty((), dtype)
    fill[()] = dataset.fillvalue
    if dtype.kind == "O" and fill.item() is None:
        items = h5py.check_vlen_dtype(dtype)
        fill[()] = b"" if items in (str, bytes) else np.empty(0, items)
    chunks = placed[0][0].layout.chunks if placed and len(placed[0][0].layout.chunks) == len(shape) else None
    gaps = [] if covered else [(0, shape[0], fill)]
    return Source(shape, dtype, pieces, gaps=gaps, overlaps=overlaps, chunks=chunks)
