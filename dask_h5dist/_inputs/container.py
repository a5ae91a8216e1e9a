"""`Container`: the arrays, attributes and sources of one input, which is a store or an ordinary file."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import foreign_attrs
from dask_h5dist._hdf5.links import open_node
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._hdf5.remote import despite_misses, fetching
from dask_h5dist._hdf5.walk import Node, walk
from dask_h5dist._inputs.flags import flags_of_array, flags_of_group
from dask_h5dist._inputs.hdf5_file import only_dataset, ordinary_source
from dask_h5dist._model.attributes import Attrs
from dask_h5dist._model.dtypes import varies_in_length
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import is_within
from dask_h5dist._model.source import Source
from dask_h5dist._store.external_edits import additions_of, is_edited, needs_netcdf_view
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist.errors import ArgumentError, UnknownNameError

N_EXAMPLES = "n_examples"  # The attribute in which a Cerebras Model Zoo file declares its rows.


class Arrays(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # A shape is empty if the array cannot have rows.
    rows: int | None  # If the input declares them.
    # The true shapes of per-row datasets that another tool has added to a merged file. `shapes` has () there.
    added: Mapping[str, tuple[int, ...]] = {}


class Tree(NamedTuple):
    """The arrays below a group. Names are relative to the group, whose own attributes have the owner ""."""

    names: list[str]
    attrs: Attrs
    extra: Mapping[str, Any] = {}  # What an adaptor has noted, if the group is one of a store.


def join_names(group: str, name: str) -> str:
    return f"{group}/{name}".strip("/")


class Container(ABC):
    path: Path
    master: Master | None = None  # For what only a store has: a schema, IDs and partitions.
    is_pinned = False  # Whether the user has fixed its version, so that `master` may not know later ones.

    @property
    def label(self) -> str:
        """What errors call it."""
        return str(self.path)

    @property
    def extra(self) -> Mapping[str, Any]:
        """What an adaptor has noted in the manifest."""
        return self.master.extra if self.master else {}

    @property
    def ids_name(self) -> str | None:
        """The name of the array of IDs, if there is one."""
        return self.master.schema.dim if self.master and self.master.schema.ids else None

    @property
    def groups(self) -> list[str]:
        """The groups below this one that have dimensions and rows of their own, as in a store."""
        within = self.master.groups_within()[1:] if self.master else []
        return [group.group_path for group in within if not group.group.is_blank]

    def locate(self, name: str) -> tuple["Container", str]:
        """The group of a store that a name leads into, and the rest of the name."""
        return self, name

    def flags(self, name: str) -> Source:
        """The flags of the rows of an array."""
        return flags_of_array(self.source(name, lead_first=True))

    @fetching
    def scale_names(self, name: str) -> list[str | None]:
        """For each axis of a dataset, the name of the dimension scale attached to it, if any."""
        with open_node(self.path, self.master.full_name(name) if self.master else name) as target:
            return [axis[0].name.rpartition("/")[2] if len(axis) else None for axis in target.node.dims]

    @abstractmethod
    def only_array(self) -> str:
        """The name of the array that is meant when none is named. Raises if there are several."""

    @abstractmethod
    def arrays(self) -> Arrays:
        """Every array, without entering groups that are only linked to."""

    @abstractmethod
    def tree(self, group: str, wanted: Sequence[str]) -> Tree:
        """The arrays of a group that lie at or below the names in `wanted`."""

    @abstractmethod
    def attrs(self, owners: Collection[str]) -> Attrs:
        """The attributes of these arrays and groups. An owner without any may be left out."""

    @abstractmethod
    def source(self, name: str | None, *, lead_first: bool = False) -> Source:
        """The named array, or the only one. `lead_first` moves the rows of a store's variable to axis 0."""


class FileContainer(Container):
    """An ordinary HDF5 file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def only_array(self) -> str:
        return only_dataset(self.path)

    def _walk(self, start: str, **options: bool) -> list[Node]:
        nodes = walk(self.path, start, **options)
        for node in nodes:
            if node.error:
                raise node.error
        return nodes

    @fetching
    def arrays(self) -> Arrays:
        with open_ordinary(self.path) as file:
            is_declared = N_EXAMPLES in file.attrs  # `get` would take a damaged attribute for an absent one.
            declared = np.asarray(file.attrs[N_EXAMPLES] if is_declared else "")
        nodes = self._walk("/", follow_links=False)
        shapes = {node.name: node.shape or () for node in nodes if node.kind in ("data", "scale")}
        for link in (node.name for node in nodes if node.kind == "link"):
            try:
                shapes[link] = self.source(link).shape
            except UnknownNameError:  # It leads to a group, or nowhere.
                shapes[link] = ()
        is_count = declared.size == 1 and declared.dtype.kind in "iu"
        return Arrays(shapes, int(declared.item()) if is_count else None)

    def tree(self, group: str, wanted: Sequence[str]) -> Tree:
        owners, datasets = [], {}
        for name in wanted:
            parts = name.split("/")
            owners += ["/".join(parts[:depth]) for depth in range(len(parts))]
            for node in self._walk(join_names(group, name), every_path=True):
                owners.append(join_names(name, node.name))
                if node.is_dataset:
                    datasets[owners[-1]] = node
        # A dimension scale counts only if it is named, or is shaped like the data.
        data_shapes = {node.shape for node in datasets.values() if node.kind == "data"}
        names = [
            name
            for name, node in datasets.items()
            if name in wanted or (node.kind != "dimension" and (not data_shapes or node.shape in data_shapes))
        ]
        attrs = _relative_to(group, self.attrs([join_names(group, owner) for owner in owners]))
        return Tree(names, {owner: _without_nulls(own) for owner, own in attrs.items()})

    @fetching
    def attrs(self, owners: Collection[str]) -> Attrs:
        found = {}
        with open_ordinary(self.path) as file:
            for owner in dict.fromkeys(owners):
                with despite_misses(), open_node(self.path, owner, file) as target:
                    if (node := target.node) is not None:
                        found[owner] = foreign_attrs(node)
        return found

    def source(self, name: str | None, *, lead_first: bool = False) -> Source:
        return ordinary_source(self.path, name)


class StoreContainer(Container):
    """A group of a store or merged file. What the manifest does not list is read as from an ordinary file."""

    master: Master

    def __init__(self, master: Master, *, is_pinned: bool = False) -> None:
        self.path, self.master, self.is_pinned = master.path, master, is_pinned

    def only_array(self) -> str:
        return self.master.variable_name(None)

    def locate(self, name: str) -> tuple["StoreContainer", str]:
        group, own = self.master.locate(name)
        return StoreContainer(group), own

    def flags(self, name: str) -> Source:
        group, own = self.master.locate(name)
        has_rows = self.source(name, lead_first=True).shape[:1] == (group.rows,)
        return flags_of_group(group) if has_rows and own not in group.schema.statics else super().flags(name)

    def arrays(self) -> Arrays:
        schema, rows = self.master.schema, self.master.rows
        shapes = {name: (rows, *variable.shape) for name, variable in schema.variables.items()}
        if schema.ids:
            shapes[schema.dim] = (rows,)
        additions, added = [] if self.master.group_path else additions_of(self.master), {}
        if additions and self.master.manifest.merged:
            nodes = [node for node in walk(self.path, follow_links=False) if node.kind != "group"]
            nodes = [node for node in nodes if any(is_within(node.name, name) for name in additions)]
            additions = [node.name for node in nodes if node.kind != "dimension"]
            for node in nodes:
                shape = node.shape or ()
                has_rows = node.kind == "data" and shape[:1] == (rows,)
                if has_rows and self.scale_names(node.name)[0] in (schema.dim, None):
                    added[node.name] = shape
        return Arrays(shapes | dict.fromkeys([*schema.statics, *additions], ()), rows, added)

    def tree(self, group: str, wanted: Sequence[str]) -> Tree:
        names: list[str] = []
        attrs: dict[str, Mapping[str, Any]] = {}
        holder, rest = self.master.locate(group)
        group = join_names(self.master.group_path, group)
        starts = [join_names(group, name) for name in wanted]
        for each in holder.groups_within():
            schema = each.schema
            variables = [each.full_name(name) for name in schema.variables]
            # These are no part of the tree that was stored, so they come only when named.
            if_named = set(map(each.full_name, (*schema.statics, *([schema.dim] if schema.ids else []))))
            for start in starts:
                names += [start] if start in if_named else [n for n in variables if is_within(n, start)]
            attrs |= {join_names(each.group_path, owner): own for owner, own in read_all_attrs(each).items()}
        if self.master.manifest.merged and (not names or needs_netcdf_view(self.master)):
            return FileContainer(self.path).tree(group, wanted)._replace(extra={} if rest else holder.extra)
        relative = [name[len(group) :].lstrip("/") for name in dict.fromkeys(names)]
        return Tree(relative, _relative_to(group, attrs), {} if rest else holder.extra)

    def attrs(self, owners: Collection[str]) -> Attrs:
        places = {owner: self.master.locate(owner) for owner in owners}
        groups = {group.group_path: group for group, _ in places.values()}
        stored = {path: read_all_attrs(group) for path, group in groups.items()}
        attrs: dict[str, Mapping[str, Any]] = {}
        added = {}
        for owner, (group, own) in places.items():
            schema = group.schema
            is_ours = own in schema.variables or own in schema.statics or own in (schema.dim, schema.flags)
            if own in stored[group.group_path]:
                attrs[owner] = stored[group.group_path][own]
            elif group.manifest.merged and not is_ours:
                added[group.full_name(own)] = owner
        found = FileContainer(self.path).attrs(added) if added else {}
        return attrs | {added[name]: own for name, own in found.items()}

    def source(self, name: str | None, *, lead_first: bool = False) -> Source:
        group, own = self.master.locate(name or "")
        schema = group.schema
        is_listed = not own or own in schema.variables or own in schema.statics or own == schema.dim
        if not is_listed and (group.manifest.merged or (own == schema.flags and group.file is None)):
            if not group.manifest.merged and sum(each.grid.per_slab for each in group.group.row_sets) > 1:
                raise ArgumentError(
                    f"A row of {self.path} lies in several partitions, and its dataset {own!r} shows those "
                    "of the first alone; Store.flags() combines them."
                )
            return ordinary_source(self.path, group.full_name(own))
        source = group.source(own or None, lead_first=lead_first)
        if varies_in_length(source.dtype) and is_edited(group):  # Our checksums of its strings may be stale.
            source.pieces = [piece._replace(tag="") for piece in source.pieces]
        return source


def _relative_to(group: str, attrs: Attrs) -> Attrs:
    return {owner[len(group) :].lstrip("/"): own for owner, own in attrs.items() if is_within(owner, group)}


def _without_nulls(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """An attribute without a value, as netCDF writes for an empty string, becomes an empty array."""
    return {k: np.empty(0, v.dtype) if isinstance(v, h5py.Empty) else v for k, v in attrs.items()}
