"""Which file names in a folder a store needs, and which files it may delete."""

from itertools import pairwise
from pathlib import Path

from dask_h5dist._hdf5.records import stamp_of
from dask_h5dist._io import storage
from dask_h5dist._model.manifest import Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import Template
from dask_h5dist.errors import ExistsError


def remaining_partitions(path: Path, manifest: Manifest) -> list[str]:
    """The partitions that are still beside a merged file. Other files may have taken their names."""
    pairs = zip(manifest.files, manifest.tags, strict=True)
    return [name for name, tag in pairs if tag and stamp_of(path.with_name(name)).get("tag") == tag]


def own_files(master: Master | None, path: Path, template: Template) -> list[str]:
    """The partitions that replacing the store at `path` may delete."""
    if master:
        if not master.manifest.merged:
            return master.manifest.files
        # Unless it was merged in place, its partitions belong to the store that it was merged from.
        in_place = master.manifest.merged["source"] == master.path.name
        return remaining_partitions(path, master.manifest) if in_place else []
    names = [name for name in storage.list_folder(path.parent) if template.rows_of(name)]
    return [name for name in names if stamp_of(path.with_name(name)).get("template") == template.text]


def usual_names(template: Template, bounds: list[int]) -> list[str]:
    return [template.partition(start, stop, bounds[-1]) for start, stop in pairwise(bounds)]


def check_names_free(path: Path, names: list[str], own: list[str]) -> None:
    present = set(storage.list_folder(path.parent)) - set(own)
    if taken := present.intersection(names):
        raise ExistsError(
            f"{path.with_name(min(taken))} is in the way and is not part of the store; "
            "move it, or choose another path."
        )
