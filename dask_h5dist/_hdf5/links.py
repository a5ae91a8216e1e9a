"""Following soft and external links ourselves, so that a piece names the file that holds its bytes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._hdf5.remote import fetching, refuse_growing
from dask_h5dist._io import storage
from dask_h5dist._model.urls import Url, as_path, is_url, split_path
from dask_h5dist.errors import DamagedError

_MAX_LINKS = 16  # HDF5's own limit.


def anchored(path: str | Path) -> Path:
    """An absolute path whose last part stays a link if it is one: HDF5 looks for other files beside that."""
    folder, name = split_path(path)
    return storage.real_path(folder) / name


def own_children(group: Any, kind: type = object) -> dict[str, Any]:
    """The nodes that are in a group itself, rather than linked to from it."""
    found = {name: group[name] for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink)}
    return {name: node for name, node in found.items() if isinstance(node, kind)}


def _is_listed(group: Any, parts: list[bytes]) -> bool:
    for depth in range(1, len(parts) + 1):
        if not group.id.links.exists(here := b"/".join(parts[:depth])):
            return False
        if depth < len(parts) and h5py.h5o.get_info(group.id, here).type != h5py.h5o.TYPE_GROUP:
            return False
    return True


def node_at(group: Any, name: str) -> Any:
    """The node of this name, or None if there is none. h5py's `get` gives None for a damaged one too."""
    raw = name.encode(errors="surrogateescape")
    try:
        return group[raw]
    except (KeyError, UnicodeDecodeError):  # The latter if HDF5's message quotes a name that is not UTF-8.
        start = group["/"] if name.startswith("/") else group
        if _is_listed(start, [part for part in raw.split(b"/") if part not in (b"", b".")]):
            raise
        return None


def links_below(group: Any) -> dict[str, int]:
    """The path and HDF5's type of every link below a group. Only hard links are followed."""
    found: dict[str, int] = {}

    def note(name: bytes, info: Any) -> None:
        found[name.decode(errors="surrogateescape")] = info.type

    group.id.links.visit(note, info=True)
    return found


def raw_files(path: Path, dataset: Any) -> list[Path]:
    """The files of a dataset's external storage. `dataset` is a low-level ID."""
    properties = dataset.get_create_plist()
    count = properties.get_external_count()
    if is_url(path):  # The reader refuses such a dataset.
        return []
    return [path.parent / os.fsdecode(properties.get_external(n)[0]) for n in range(count)]


def referenced_file(referrer: Path, name: str, prefix_variable: str) -> Path:
    """Where a file named inside another is, or should be.

    This is HDF5's search but for its last resort, the working directory, where a namesake may lie.
    What a remote file names lies beside it: it must lead neither to a local file nor to another host.
    """
    folder = referrer.parent
    if isinstance(text := str(referrer), Url):
        return as_path(text.beside(name))
    if os.path.isabs(name) and storage.is_file(name):
        return anchored(name)
    short = os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", f"{folder}/").split(os.pathsep)
    places = [Path(prefix, short) for prefix in prefixes if prefix] + [folder / short]
    places.append(storage.real_path(referrer).parent / short)
    return anchored(next((place for place in places if storage.is_file(place)), folder / name))


class LinkTarget(NamedTuple):
    """Where a name ends once its links are followed."""

    path: Path
    name: str  # Without links. An absent name is resolved as far as it goes.
    file: Any  # `path`, open.

    @property
    def node(self) -> Any:
        """The group, dataset or named type; None if it is absent."""
        node = node_at(self.file, self.name)
        refuse_growing(self.file, node)
        return node


def _follow_first_link(file: Any, path: Path, name: str, parts: list[str]) -> tuple[Path, str] | None:
    """The file and name after the first soft or external link among `parts`; None if there is no link."""
    links = file.id.links
    for depth in range(1, len(parts) + 1):
        here, rest = "/".join(parts[:depth]).encode(errors="surrogateescape"), parts[depth:]
        if not links.exists(here):
            break
        kind = links.get_info(here).type
        if kind == h5py.h5l.TYPE_SOFT:
            value = links.get_val(here).decode(errors="surrogateescape")
            parents = [] if value.startswith("/") else parts[: depth - 1]
            return path, "/".join([*parents, value, *rest])
        if kind == h5py.h5l.TYPE_EXTERNAL:
            target, value = map(os.fsdecode, links.get_val(here))
            other = referenced_file(path, target, "HDF5_EXT_PREFIX")
            if not storage.is_file(other):
                raise DamagedError(f"{other}, which {name!r} in {path} links to, is missing. Restore it.")
            return other, "/".join([value, *rest])
        if rest and h5py.h5o.get_info(file.id, here).type != h5py.h5o.TYPE_GROUP:
            break
    return None


@contextmanager
def open_node(path: Path, name: str, file: Any = None) -> Iterator[LinkTarget]:
    """Follow the links in a name, and open the file where they end. Pass `file` if `path` is open already."""
    for _ in range(_MAX_LINKS + 1):
        parts = [part for part in name.split("/") if part not in ("", ".")]
        with open_ordinary(path) if file is None else nullcontext(file) as opened:
            step = _follow_first_link(opened, path, name, parts)
            if step is None:
                yield LinkTarget(path, "/".join(parts) or "/", opened)
                return
        (path, name), file = step, None
    raise DamagedError(f"The links to {name!r} in {path} go round in a circle.")


@fetching
def locate_node(path: Path, name: str) -> tuple[Path, str]:
    """The file and the link-free name of a node."""
    with open_node(path, name) as target:
        return target.path, target.name
