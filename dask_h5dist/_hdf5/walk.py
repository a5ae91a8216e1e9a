"""The one walk over the groups, datasets and links of an ordinary file."""

import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import h5py

from dask_h5dist._hdf5.links import open_node
from dask_h5dist._hdf5.netcdf import is_bare, is_scale
from dask_h5dist._hdf5.remote import despite_misses, fetching, grows_with_sources
from dask_h5dist._io import storage
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.urls import is_url
from dask_h5dist.errors import DamagedError

NodeKind: TypeAlias = Literal[
    "group",
    "data",
    "scale",  # A dimension scale with values: a coordinate.
    "dimension",  # A dimension scale without values.
    "link",  # A soft or external link that was not followed.
    "dangling link",  # A soft link to a name that its own file lacks. It hides no data.
    "broken link",  # Any other link that leads nowhere, or an unreadable node. It may hide data.
]
_Identity: TypeAlias = tuple[Path, int]  # The real path of a file, and an address in it.


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    name: str  # Relative to the start of the walk, whose own name is "".
    kind: NodeKind
    shape: tuple[int, ...] | None = None
    is_alias: bool = False  # Whether the same dataset is listed earlier, under another name.
    is_external: bool = False  # Whether this name is an external link.
    error: DamagedError | None = None  # For a broken link whose file is missing or unreadable.

    @property
    def is_dataset(self) -> bool:
        return self.kind in ("data", "scale", "dimension")


@dataclass(frozen=True, slots=True, kw_only=True)
class _Link:
    name: str
    is_external: bool
    holder: Path  # The real path of the file that the link is in.
    ancestors: frozenset[_Identity]


class _Walk:
    def __init__(
        self, path: Path, start: str, *, follow_links: bool, every_path: bool, names_only: bool
    ) -> None:
        self._path, self._start = path, start
        self._follow_links, self._every_path = follow_links, every_path
        self._names_only = names_only
        self._seen: set[_Identity] = set()
        self.nodes: list[Node] = []

    def follow(self, link: _Link) -> None:
        name, is_external, links = link.name, link.is_external, []
        try:
            with open_node(self._path, f"{self._start}/{name}") as target:
                real, node = storage.real_path(target.path), target.node
                if node is not None:
                    identity = (real, h5py.h5o.get_info(node.id).addr)
                    links = self._visit(name, node.id, identity, link.ancestors, is_external=is_external)
                elif is_external or real != link.holder:
                    self.nodes.append(Node(name=name, kind="broken link", is_external=is_external))
                elif name:
                    self.nodes.append(Node(name=name, kind="dangling link"))
        except DamagedError as error:
            if not name:
                raise
            self.nodes.append(Node(name=name, kind="broken link", is_external=is_external, error=error))
        for below in links:
            with despite_misses():
                self.follow(below)

    def _visit(
        self,
        name: str,
        node: Any,
        identity: _Identity,
        ancestors: frozenset[_Identity],
        *,
        is_external: bool = False,
    ) -> list[_Link]:
        """Note a node, given by its low-level ID, and all below it. Return the links still to be followed."""
        is_alias = identity in self._seen
        self._seen.add(identity)
        if isinstance(node, h5py.h5d.DatasetID):
            has_shape = not (is_url(self._path) and grows_with_sources(node))
            kind: NodeKind = _dataset_kind(node) if has_shape else "data"
            shape = node.shape if has_shape else None
            self.nodes.append(
                Node(name=name, kind=kind, shape=shape, is_alias=is_alias, is_external=is_external)
            )
        is_repeat = identity in ancestors if self._every_path else is_alias
        if not isinstance(node, h5py.h5g.GroupID) or is_repeat:
            return []
        self.nodes.append(Node(name=name, kind="group"))
        return self._visit_members(name, node, identity[0], ancestors | {identity})

    def _visit_members(
        self, name: str, group: Any, real: Path, ancestors: frozenset[_Identity]
    ) -> list[_Link]:
        links = []
        for member, (link_type, address) in _members(group, as_in_h5py=self._every_path).items():
            if member == PRIVATE.encode():
                continue
            below = posixpath.join(name, member.decode(errors="surrogateescape"))
            if link_type == h5py.h5l.TYPE_HARD:
                with despite_misses():
                    links += self._visit_member(below, group, member, (real, address), ancestors)
                continue
            is_external = link_type != h5py.h5l.TYPE_SOFT
            link = _Link(name=below, is_external=is_external, holder=real, ancestors=ancestors)
            if not self._follow_links:
                self.nodes.append(Node(name=below, kind="link", is_external=is_external))
            elif self._every_path:
                self.follow(link)
            else:
                links.append(link)
        return links

    def _visit_member(
        self, name: str, group: Any, member: bytes, identity: _Identity, ancestors: frozenset[_Identity]
    ) -> list[_Link]:
        try:
            if self._names_only and h5py.h5o.get_info(group, member).type == h5py.h5o.TYPE_DATASET:
                self.nodes.append(Node(name=name, kind="data"))
                return []
            node = h5py.h5o.open(group, member)
        except (KeyError, RuntimeError) as error:
            damage = DamagedError(f"{identity[0]} cannot be read as HDF5: {error}. Restore the file.")
            self.nodes.append(Node(name=name, kind="broken link", error=damage))
            return []
        return self._visit(name, node, identity, ancestors)


def _members(group: Any, *, as_in_h5py: bool) -> dict[bytes, tuple[int, int]]:
    """The type of each link in a group, and the address that a hard link leads to, in the order of names.

    h5py's order is that of creation, if the group tracks it.
    """
    found: dict[bytes, tuple[int, int]] = {}
    by_creation = as_in_h5py and group.get_create_plist().get_link_creation_order()
    index = h5py.h5.INDEX_CRT_ORDER if by_creation else h5py.h5.INDEX_NAME
    group.links.iterate(
        lambda name, info: found.update({name: (info.type, info.u)}), info=True, idx_type=index
    )
    return found


def _dataset_kind(dataset_id: Any) -> NodeKind:
    if not h5py.h5ds.is_scale(dataset_id):  # The usual case, which needs no high-level object.
        return "data"
    dataset = h5py.Dataset(dataset_id)
    return "dimension" if is_bare(dataset) else "scale" if is_scale(dataset) else "data"


@fetching
def walk(
    path: Path,
    start: str = "/",
    *,
    follow_links: bool = True,
    every_path: bool = False,
    names_only: bool = False,
) -> list[Node]:
    """The nodes at and below a name, but for our own bookkeeping. Parents come before their members.

    By default each group is entered once, members come in the order of their names, and what lies behind
    links comes last, so that a dataset's own name precedes its aliases. With `every_path` the walk is what
    indexing in h5py would find, in h5py's order. Links may go round in a circle.
    `names_only` saves opening the datasets; their shapes, kinds and aliases are then not reliable.
    """
    state = _Walk(path, start, follow_links=follow_links, every_path=every_path, names_only=names_only)
    state.follow(_Link(name="", is_external=False, holder=storage.real_path(path), ancestors=frozenset()))
    return state.nodes
