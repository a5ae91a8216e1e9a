"""Following soft and external links ourselves, so that a piece names the file that holds its bytes."""

import os
from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._io import disk, storage
from dask_h5dist.errors import DamagedError

_MAX_LINKS = 16  # HDF5's own limit.


def anchored(path: str | Path) -> Path:
    """An absolute path whose last part stays a link if it is one: HDF5 looks for other files beside that."""
    folder, name = os.path.split(path)
    return disk.real_path(folder) / name


def own_children(group: Any, kind: type = object) -> dict[str, Any]:
    """The nodes that are in a group itself, rather than linked to from it."""
    found = {name: group[name] for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink)}
    return {name: node for name, node in found.items() if isinstance(node, kind)}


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
    return [path.parent / os.fsdecode(properties.get_external(n)[0]) for n in range(count)]


def referenced_file(referrer: Path, name: str, prefix_variable: str) -> Path:
    """Where a file named inside another is, or should be.

    This is HDF5's search but for its last resort, the working directory, where a namesake may lie.
    """
    folder = referrer.parent
    if os.path.isabs(name) and storage.is_file(name):
        return anchored(name)
    short = os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", f"{folder}/").split(os.pathsep)
    places = [Path(prefix, short) for prefix in prefixes if prefix] + [folder / short]
    places.append(disk.real_path(referrer).parent / short)
    return anchored(next((place for place in places if storage.is_file(place)), folder / name))


def locate_node(path: Path, name: str) -> tuple[Path, str]:
    """The file and the link-free path of a node. An absent name is returned as far as it resolves."""
    for _ in range(_MAX_LINKS + 1):
        parts = [part for part in name.split("/") if part not in ("", ".")]
        with open_ordinary(path) as file:
            for depth in range(1, len(parts) + 1):
                here, rest = "/".join(parts[:depth]).encode(errors="surrogateescape"), parts[depth:]
                links = file.id.links
                if not links.exists(here):
                    return path, "/".join(parts)
                kind = links.get_info(here).type
                if kind == h5py.h5l.TYPE_SOFT:
                    value = links.get_val(here).decode(errors="surrogateescape")
                    name = "/".join([*([] if value.startswith("/") else parts[: depth - 1]), value, *rest])
                    break
                if kind == h5py.h5l.TYPE_EXTERNAL:
                    target, value = map(os.fsdecode, links.get_val(here))
                    other = referenced_file(path, target, "HDF5_EXT_PREFIX")
                    if not storage.is_file(other):
                        raise DamagedError(
                            f"{other}, which {name!r} in {path} links to, is missing. Restore it."
                        )
                    path, name = other, "/".join([value, *rest])
                    break
                if rest and h5py.h5o.get_info(file.id, here).type != h5py.h5o.TYPE_GROUP:
                    return path, "/".join(parts)
            else:
                return path, "/".join(parts) or "/"
    raise DamagedError(f"The links to {name!r} in {path} go round in a circle.")
