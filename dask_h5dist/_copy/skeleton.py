"""The copy of a file without its large values: objects, links, attributes and the user block."""

import io
import posixpath
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._copy.cells import References, copy_cells, opaque
from dask_h5dist._copy.datasets import Datasets, Job
from dask_h5dist._copy.hierarchy import (
    ROOT,
    Hierarchy,
    Link,
    address_of,
    attribute_names,
    hierarchy_of,
    text_of,
)
from dask_h5dist._copy.outside import check_external_links
from dask_h5dist._draft.routes import Route
from dask_h5dist._hdf5.open import access_through, open_ordinary
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._model.arguments import some
from dask_h5dist._model.warn import warn

# HDF5 writes the oldest format that can hold each object, so only what needed a newer one gets it.
_FORMATS = ("v108", "latest")


def _like_group(group: Any, properties: Any) -> Any:
    """A group's own list would also bring the addresses of its index."""
    own = group.get_create_plist()
    properties.set_link_creation_order(own.get_link_creation_order())
    properties.set_attr_creation_order(own.get_attr_creation_order())
    properties.set_obj_track_times(False)
    return properties


def _empty_file(old: Any, path: Path) -> bytes:
    """One with the user block and the kind of root group of the file `old`, which is at `path`."""
    creation = _like_group(h5py.h5g.open(old, ROOT), h5py.h5p.create(h5py.h5p.FILE_CREATE))
    creation.set_userblock(size := old.get_create_plist().get_userblock())
    access = access_through(image := io.BytesIO())
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V110)
    h5py.h5f.create(b"empty", h5py.h5f.ACC_TRUNC, fcpl=creation, fapl=access).close()
    with storage.open_blob(path) as blob:
        return blob.read(0, size) + image.getvalue()[size:]


class _Builder:
    def __init__(self, old: Any, hierarchy: Hierarchy, datasets: Datasets) -> None:
        self._old, self._new = old, datasets.file.h5.id
        self._members, self._links, self._datasets = *hierarchy, datasets
        self._places = {next(iter(self._members)): (ROOT, address_of(h5py.h5g.open(self._new, ROOT)))}
        self._types: dict[int, Any] = {}
        self._references = References(old, self._new, self._places)

    def build(self) -> None:
        # A named type must exist before its users, yet be named in its turn. It waits in a nameless group.
        waiting = h5py.h5g.create(self._new, None)
        for address, member in self._members.items():
            if member.kind == h5py.h5o.TYPE_NAMED_DATATYPE:
                self._types[address] = h5py.h5t.open(self._old, member.path).copy()
                self._types[address].commit(waiting, b"%d" % address)
        for link in self._links:
            self._add(link)
        for member in self._members.values():
            self._copy_attributes(member.path)
        for path, regions in self._datasets.through_hdf5:
            old, new = h5py.h5d.open(self._old, path), h5py.h5d.open(self._new, path)
            for region in regions:
                copy_cells(old, new, region, self._references, text_of(path))
        if broken := list(self._references.broken):
            warn(
                f"References in {some(broken, 5)} lead to nothing that has a name, and are null in the copy."
            )

    def _type_for(self, node: Any) -> Any:
        """The copy's type for a dataset or attribute of the original."""
        kind = node.get_type()
        return (kind.committed() and self._types.get(address_of(kind))) or kind.copy()

    def _add(self, link: Link) -> None:
        path, options = link.path, h5py.h5p.create(h5py.h5p.LINK_CREATE)
        options.set_char_encoding(link.charset)
        parent, name = posixpath.split(path)
        group = h5py.h5g.open(self._new, parent)
        if link.kind == h5py.h5l.TYPE_SOFT:
            group.links.create_soft(name, link.value, lcpl=options)
        elif link.kind == h5py.h5l.TYPE_EXTERNAL:
            group.links.create_external(name, *link.value, lcpl=options)
        elif link.value in self._places:
            h5py.h5o.link(h5py.h5o.open(self._new, self._places[link.value][0]), group, name, lcpl=options)
        else:
            if (made := self._create(link.value)) is not None:
                h5py.h5o.link(made, group, name, lcpl=options)
            else:
                bare = h5py.h5p.create(h5py.h5p.OBJECT_COPY)
                bare.set_copy_object(h5py.h5o.COPY_WITHOUT_ATTR_FLAG)
                h5py.h5o.copy(self._old, path, group, name, copypl=bare, lcpl=options)
            self._places[link.value] = path, h5py.h5o.get_info(group, name).addr

    def _create(self, address: int) -> Any:
        path, kind = self._members[address]
        if kind == h5py.h5o.TYPE_NAMED_DATATYPE:
            return self._types[address]
        node = h5py.h5o.open(self._old, path)
        if kind == h5py.h5o.TYPE_DATASET:
            return self._datasets.create(node, path, self._type_for(node))
        return h5py.h5g.create(
            self._new, None, gcpl=_like_group(node, h5py.h5p.create(h5py.h5p.GROUP_CREATE))
        )

    def _copy_attributes(self, path: bytes) -> None:
        old, new = h5py.h5o.open(self._old, path), h5py.h5o.open(self._new, path)
        for name in attribute_names(old):
            attribute = h5py.h5a.open(old, name)
            kind, space = attribute.get_type(), attribute.get_space()
            made = h5py.h5a.create(new, name, self._type_for(attribute), space)
            if space.get_simple_extent_npoints():
                attribute.read(cells := np.zeros(space.shape, opaque(kind)), mtype=kind)
                owner = f"{text_of(path)}@{text_of(name)}"
                made.write(self._references.translate(cells, kind, owner), mtype=kind)
        if comment := h5py.h5g.open(self._old, ROOT).get_comment(path):
            h5py.h5g.open(self._new, ROOT).set_comment(path, comment)


def _ranks(file: Any, hierarchy: Hierarchy) -> dict[str, int]:
    paths = (member.path for member in hierarchy.members.values() if member.kind == h5py.h5o.TYPE_DATASET)
    return {text_of(path): h5py.h5d.open(file, path).rank for path in paths}


def write_skeleton(job: Job, path: Path) -> list[Route]:
    """Create the file at `path`. What is returned writes the values that it still lacks."""
    with open_ordinary(job.original.path) as old:
        hierarchy = hierarchy_of(old.id)
        check_external_links(hierarchy.links, job.source, job.target)
        if job.coding.chunks is not None:
            job.coding.check_applies(_ranks(old.id, hierarchy))
        empty = _empty_file(old.id, job.original.path)
        with LocalWriter(path, job.target) as writer:
            with as_write_error(job.target):
                writer.write([empty], 0)
            with NewFile(writer, libver=_FORMATS, existing=True) as file:
                datasets = Datasets(job, file)
                _Builder(old.id, hierarchy, datasets).build()
            writer.sync(touch=False)
    job.original.check_unchanged()
    return datasets.routes()
