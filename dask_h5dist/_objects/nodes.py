"""The marks on a node of an object tree, and safe steps from one node to the next."""

from typing import Any, TypeAlias

import h5py

from dask_h5dist.errors import DamagedError, FormatError

Node: TypeAlias = "h5py.Group | h5py.Dataset"

STRATEGY = "h5dist_strategy"
VERSIONS = "h5dist_versions"
CLASS = "h5dist_class"
CLASS_VERSION = "h5dist_class_version"
# On the top of a dump: tells it from a later one in the same place.
DUMP_ID = "h5dist_dump_id"
OBSERVABLE = "h5dist_observable"
# On a member whose observables have been extended together with those of a group above it.
JOINED = "h5dist_joined"
# On the top of a dump: the children that an overridden `to_h5` wrote, which no list of keys mentions.
EXTRAS = "h5dist_extras"
# Present only while rows are being appended: how many of them are known to be complete.
COMMITTED = "h5dist_committed_rows"
LEGACY_STRATEGY = "H5Data_strategy"
# Starts the name of a group in which nodes are prepared. One is left behind only if its process is killed.
SCRATCH = ".h5dist-scratch-"

# Levels of nesting. Every level takes several Python frames, and Python allows 1,000 of those.
MAX_DEPTH = 64


def where(node: Node) -> str:
    """Name a node for an error message."""
    file = node.file
    # A file in memory has no name but that of its buffer.
    return repr(node.name) if file.driver == "fileobj" else f"{node.name!r} of {file.filename}"


def text_attribute(node: Node, name: str) -> str | None:
    """Return a string attribute, or None if the node has none of that name."""
    if name not in node.attrs:
        return None
    value = node.attrs[name]
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if not isinstance(value, str):
        raise DamagedError(f"Attribute {name} on {where(node)} should be text. Restore the file from a copy.")
    return value


def is_marked(node: Node) -> bool:
    """Whether this package, tdg or supervillain wrote the node as a value."""
    return STRATEGY in node.attrs or LEGACY_STRATEGY in node.attrs


def child(group: h5py.Group, path: str) -> Any:
    """Return a node below `group`, without following links that could lead into other files."""
    node = group
    for name in path.split("/"):
        link = node.get(name, getlink=True)
        if link is None:
            raise DamagedError(f"{where(group)} has lost its member {path!r}. Restore the file from a copy.")
        if not isinstance(link, h5py.HardLink):
            raise FormatError(
                f"Member {path!r} in {where(group)} is a soft or external link, and objects are not read "
                "through links. Load the link's target, or leave the member out with fields=."
            )
        node = node[name]
    return node


def require_own_data(dataset: h5py.Dataset) -> None:
    """Refuse a dataset whose bytes lie in other files, where HDF5 would read a lost file as zeros."""
    if dataset.is_virtual or dataset.external:
        raise FormatError(f"{where(dataset)} keeps its data in other files. Read it with dask_h5dist.load.")
