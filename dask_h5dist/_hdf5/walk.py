"""The datasets that a name can reach in an ordinary file, also through soft and external links."""

import posixpath
from pathlib import Path
from typing import Literal, NamedTuple

import h5py

from dask_h5dist._hdf5.links import links_below, locate_node
from dask_h5dist._hdf5.netcdf import is_bare, is_scale
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._io import disk
from dask_h5dist._model.names import PRIVATE
from dask_h5dist.errors import DamagedError

_HARD = h5py.h5l.TYPE_HARD

# A scale is a coordinate, a dimension is a scale without values, and a broken link may have led to anything.
# A dangling link is a soft link to a name that its own file lacks, so it hides no data.
Kind = Literal["data", "scale", "dimension", "broken link", "dangling link"]


class Reached(NamedTuple):
    name: str  # Relative to the group that was searched.
    kind: Kind
    is_alias: bool = False  # Whether the same dataset is listed earlier, under another name.


class _Search:
    def __init__(self, path: Path, group: str) -> None:
        self._path, self._group = path, group
        self._seen: set[tuple[str, int]] = set()  # The real path of the file, and the address in it.
        self.found: list[Reached] = []

    def follow(self, name: str) -> None:
        try:
            links = self._visit(name)
        except DamagedError:
            if not name:
                raise
            self.found.append(Reached(name, "broken link"))
            return
        for link in links:
            self.follow(link)

    def _visit(self, name: str) -> list[str]:
        """Note the datasets at and below a name, and return the links below it."""
        home, inner = locate_node(self._path, f"{self._group}/{name}")
        real = str(disk.real_path(home))
        with open_ordinary(home) as file:
            node = file.get(inner.encode(errors="surrogateescape"))
            if node is None and self._stays_in_file(name, home, file):
                self.found.append(Reached(name, "dangling link"))
                return []
            if node is None:
                raise DamagedError(f"{home} has no {inner!r}.")
            if isinstance(node, h5py.Dataset):
                self._note(name, real, node)
            if not isinstance(node, h5py.Group) or not self._is_new(real, node):
                return []
            links = []
            for below, kind in links_below(node).items():
                if below.split("/")[0] == PRIVATE:
                    continue
                child = node.get(below.encode(errors="surrogateescape")) if kind == _HARD else None
                if child is None:  # A link, or a node that HDF5 cannot open.
                    links.append(posixpath.join(name, below))
                elif isinstance(child, h5py.Dataset):
                    self._note(posixpath.join(name, below), real, child)
                else:
                    self._is_new(real, child)
            return links

    def _stays_in_file(self, name: str, home: Path, file: h5py.File) -> bool:
        """Whether a name is a soft link that ends in the file that holds it."""
        parent, leaf = posixpath.split(name)
        holder, group = locate_node(self._path, f"{self._group}/{parent}")
        if not name or holder != home:
            return False
        link = f"{group}/{leaf}".encode(errors="surrogateescape")
        return bool(file.id.links.get_info(link).type == h5py.h5l.TYPE_SOFT)

    def _is_new(self, real: str, node: h5py.HLObject) -> bool:
        """Whether a node is met for the first time. It is remembered."""
        identity = (real, h5py.h5o.get_info(node.id).addr)
        is_new = identity not in self._seen
        self._seen.add(identity)
        return is_new

    def _note(self, name: str, real: str, dataset: h5py.Dataset) -> None:
        kind: Kind = "dimension" if is_bare(dataset) else "scale" if is_scale(dataset) else "data"
        self.found.append(Reached(name, kind, is_alias=not self._is_new(real, dataset)))


def reachable(path: Path, group: str = "/") -> list[Reached]:
    """The datasets and broken links below a group, but for our own bookkeeping.

    The file's own datasets come first. Each group is entered once, so links may go round in a circle.
    """
    search = _Search(path, group)
    search.follow("")
    return search.found
