"""The names in an HDF5 file that a pattern matches."""

import fnmatch
import os
import re
from pathlib import Path

import h5py

from dask_h5dist._hdf5.links import open_node
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._inputs.container import join_names
from dask_h5dist._inputs.hdf5_file import offered_names
from dask_h5dist._model.names import PRIVATE, natural_key
from dask_h5dist.errors import UnknownNameError

_WILDCARD = re.compile(r"[*?[]")


def _members_matching(path: Path, group: str, part: str) -> list[str]:
    """Each group must have a match, since its rows would otherwise be left out unnoticed."""
    if not _WILDCARD.search(part):
        return [part]
    with open_node(path, group) as target:
        if not isinstance(node := target.node, h5py.Group):
            raise UnknownNameError(f"{path} has no group {group!r}; it holds {offered_names(path)}.")
        members = [os.fsdecode(name) for name in node if name != PRIVATE]
    if part in members:
        return [part]
    if found := [member for member in members if fnmatch.fnmatchcase(member, part)]:
        return found
    raise UnknownNameError(
        f"{path} has no dataset {join_names(group, part)!r}; expected one of {offered_names(path)}."
    )


@fetching
def names_matching(path: Path, pattern: str) -> list[str]:
    """In natural order. At each level, a name that exists is no pattern.

    Links are not tried, so that a broken one raises when it is read.
    """
    parts, names = [part for part in pattern.split("/") if part], [""]
    for part in parts:
        names = [join_names(group, own) for group in names for own in _members_matching(path, group, part)]
    return [pattern] if names == ["/".join(parts)] else sorted(names, key=natural_key)
