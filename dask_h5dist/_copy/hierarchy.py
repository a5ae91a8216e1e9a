"""Every object and link of an HDF5 file, in the order of their creation. Names stay bytes."""

import posixpath
from collections import deque
from typing import Any, NamedTuple

import h5py

from dask_h5dist.errors import UnsupportedError

ROOT = b"/"


class Member(NamedTuple):
    """A group, dataset or named type."""

    path: bytes  # Of the first link to it.
    kind: int


class Link(NamedTuple):
    path: bytes
    kind: int
    charset: int
    value: Any  # The address of a hard link's object, a soft link's path, or an external one's file and path.


class Hierarchy(NamedTuple):
    members: dict[int, Member]  # By address, the root first.
    links: list[Link]  # That to a group comes before those in it.


def text_of(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def address_of(node: Any) -> int:
    """What an object reference to it holds."""
    return int(h5py.h5o.get_info(node).addr)


def _links_in(group: Any) -> list[tuple[int, bytes, int, int]]:
    found: list[tuple[int, bytes, int, int]] = []
    group.links.iterate(
        lambda name, info: found.append(
            (info.corder if info.corder_valid else 0, name, info.type, info.cset)
        ),
        info=True,
    )
    return sorted(found)


def attribute_names(node: Any) -> list[bytes]:
    found: list[tuple[int, bytes]] = []
    h5py.h5a.iterate(node, lambda name, info: found.append((info.corder, name)), info=True)
    is_tracked = node.get_create_plist().get_attr_creation_order()
    return [name for _, name in (sorted(found) if is_tracked else found)]


def hierarchy_of(file: Any) -> Hierarchy:
    """`file` is a low-level ID. Soft and external links are not followed."""
    members = {address_of(h5py.h5g.open(file, ROOT)): Member(ROOT, h5py.h5o.TYPE_GROUP)}
    links, pending = [], deque([ROOT])
    while pending:
        group = h5py.h5g.open(file, parent := pending.popleft())
        for _, name, kind, charset in _links_in(group):
            path = posixpath.join(parent, name)
            if kind == h5py.h5l.TYPE_HARD:
                info = h5py.h5o.get_info(group, name)
                value = info.addr
                if value not in members:
                    members[value] = Member(path, info.type)
                    pending += [path] if info.type == h5py.h5o.TYPE_GROUP else []
            elif kind in (h5py.h5l.TYPE_SOFT, h5py.h5l.TYPE_EXTERNAL):
                value = group.links.get_val(name)
            else:
                raise UnsupportedError(f"{text_of(path)!r} is a user-defined link, which cannot be copied.")
            links.append(Link(path, kind, charset, value))
    return Hierarchy(members, links)
