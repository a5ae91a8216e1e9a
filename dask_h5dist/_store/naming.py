"""Which file names in a folder a store needs, and which files it may delete."""

from collections.abc import Iterable
from pathlib import Path

from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._io import storage
from dask_h5dist._model.manifest import Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import Template
from dask_h5dist.errors import ExistsError


def remaining_partitions(path: Path, manifest: Manifest) -> list[str]:
    """The partitions that are still beside a merged file. Other files may have taken their names."""
    pairs = zip(manifest.file_names(), (tag for each in manifest.sets for tag in each.tags), strict=True)
    tags = {name: tag for name, tag in pairs if tag}
    stamps = storage.for_each(stamp_of, map(path.with_name, tags), path)
    return [name for name, stamp in zip(tags, stamps, strict=True) if stamp.get("tag") == tags[name]]


def own_files(master: Master | None, path: Path, template: Template) -> list[str]:
    """The partitions that replacing the store at `path` may delete."""
    if master:
        if not master.manifest.merged:
            return [*master.manifest.file_names(), *master.manifest.displaced]
        # Unless it was merged in place, its partitions belong to the store that it was merged from.
        in_place = master.manifest.merged["source"] == master.path.name
        return [*remaining_partitions(path, master.manifest), *master.manifest.displaced] if in_place else []
    names = [name for name in storage.list_folder(path.parent) if template.is_usual_name(name)]
    return [name for name in names if stamp_of(path.with_name(name)).get("template") == template.text]


def check_names_free(path: Path, names: Iterable[str], own: Iterable[str]) -> None:
    new = set(names).difference(own)
    if taken := new and new.intersection(storage.list_folder(path.parent)):
        raise ExistsError(
            f"{path.with_name(min(taken))} is in the way and is not part of the store; "
            "move it, or choose another path."
        )


def lost_master_error(path: Path) -> ExistsError:
    return ExistsError(
        f"{path.parent} holds partitions whose master is lost; rebuild it with `h5dist repair`, "
        "or replace them with store(..., mode='w')."
    )
