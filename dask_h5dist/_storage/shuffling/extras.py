"""What the inputs hold besides rows, and how much of it the output can keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._format.dtypes import Array
from dask_h5dist._format.master import Master
from dask_h5dist._format.values import same_values
from dask_h5dist._storage.annex import ROOT, read_all_attrs
from dask_h5dist._storage.attrs import Encoded, foreign_attrs
from dask_h5dist._storage.files import open_ordinary
from dask_h5dist._storage.publish import replacing, writing
from dask_h5dist._storage.reader import read_source
from dask_h5dist._storage.shuffling.inventory import N_EXAMPLES, Inventory
from dask_h5dist._storage.shuffling.listing import Listing, path_of
from dask_h5dist.errors import ArgumentError

PARAMETERS = "data_params.json"

_Attrs = dict[str, dict[str, Any]]
_LISTED = 20
_MEANINGS = ("units", "calendar", "scale_factor", "add_offset", "_FillValue", "missing_value")


@dataclass(slots=True)
class Extras:
    attrs: _Attrs = field(default_factory=dict)  # By owner, as in an annex.
    statics: dict[str, Array] = field(default_factory=dict)
    parameters: Path | None = None  # The `data_params.json` to copy.
    warnings: list[str] = field(default_factory=list)

    def leave_out(self, what: str, names: Sequence[object]) -> None:
        if names:
            more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
            self.warnings.append(
                f"The shuffle leaves out {what}: {', '.join(map(str, names[:_LISTED]))}{more}."
            )


def _attrs_of(entry: Path | Master, names: Sequence[str]) -> _Attrs:
    if isinstance(entry, Master):
        return {
            owner: a for owner, a in read_all_attrs(entry.path).items() if owner == ROOT or owner in names
        }
    with open_ordinary(entry) as file:
        nodes = {ROOT: file, **{name: file.get(name) for name in names}}
        found = {owner: foreign_attrs(node) for owner, node in nodes.items() if node is not None}
    found[ROOT].pop(N_EXAMPLES, None)  # It describes the one file.
    return found


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray | np.generic | float) and isinstance(b, np.ndarray | np.generic | float):
        a, b = np.asarray(a), np.asarray(b)
        if not a.dtype.hasobject and not b.dtype.hasobject:
            return a.dtype.kind == b.dtype.kind and same_values(a, b)
        return repr(a.tolist()) == repr(b.tolist())
    return type(a) is type(b) and bool(a == b)


def _label(owner: str, name: str) -> str:
    return f"{name!r} of {owner!r}" if owner else repr(name)


def _keep_attrs(extras: Extras, inventory: Inventory, *, plain: bool) -> None:
    names = [*inventory.sources, *extras.statics]
    common: dict[tuple[str, str], Any] = {}
    differing: set[tuple[str, str]] = set()
    for position, entry in enumerate(inventory.entries):
        own = {(owner, n): v for owner, attrs in _attrs_of(entry, names).items() for n, v in attrs.items()}
        if position:
            common, before = {k: v for k, v in common.items() if k in own and _same(v, own[k])}, common
            differing |= {*before, *own} - set(common)
            if clash := [(owner, name) for owner, name in differing if owner and name in _MEANINGS]:
                raise ArgumentError(
                    f"The attribute {_label(*min(clash))} differs between {path_of(entry)} and "
                    f"{path_of(inventory.entries[0])}, so their numbers cannot be mixed; convert them first."
                )
        else:
            common = own
    extras.leave_out("attributes that differ between the inputs", sorted(_label(*key) for key in differing))
    trees = [key for key, value in common.items() if plain and isinstance(value, Encoded)]
    extras.leave_out("attributes that only a store can hold", [_label(*key) for key in trees])
    for (owner, name), value in common.items():
        if (owner, name) not in trees:
            extras.attrs.setdefault(owner, {})[name] = value


def _shared_statics(inventory: Inventory) -> Mapping[str, Array]:
    """The static variables that every input, being a store, has alike."""
    statics = {}
    masters = [entry for entry in inventory.entries if isinstance(entry, Master)]
    for name in inventory.others if len(masters) == len(inventory.entries) else ():
        if all(name in master.manifest.schema.statics for master in masters):
            values = read_source(masters[0].source(name))
            if all(_same(values, read_source(master.source(name))) for master in masters[1:]):
                statics[name] = values
    return statics


def _keep_parameters(extras: Extras, listing: Listing, output: Path) -> None:
    homes = {path_of(entry).parent for entry in listing.entries}
    roots = set(listing.roots)
    between = {up for home in homes for up in home.parents if roots.intersection((up, *up.parents))}
    folders = sorted((homes | roots | between) - {output}, key=lambda path: (len(path.parts), path))
    texts = {path: path.read_bytes() for folder in folders if (path := folder / PARAMETERS).is_file()}
    first = next(iter(texts), None)
    # One that describes only a part of the data would be wrong about the whole.
    if first and (len(set(texts.values())) == 1 or all(home.is_relative_to(first.parent) for home in homes)):
        extras.parameters = first
        texts = {path: text for path, text in texts.items() if text != texts[first]}
    extras.leave_out("parameter files that differ", list(texts))


def gather_extras(listing: Listing, inventory: Inventory, output: Path, *, plain: bool) -> Extras:
    """With `plain`, the output is files for other tools, which hold rows and simple attributes only."""
    extras = Extras(statics={} if plain else dict(_shared_statics(inventory)))
    extras.leave_out("folders that hold an earlier shuffle of the same inputs", listing.skipped)
    others = [repr(name) for name in inventory.others if name not in extras.statics]
    extras.leave_out("datasets that do not have one entry per row", others)
    _keep_attrs(extras, inventory, plain=plain)
    _keep_parameters(extras, listing, output)
    return extras


def copy_parameters(source: Path | None, folder: Path) -> None:
    if source is None:
        return
    text, target = source.read_bytes(), folder / PARAMETERS
    if not (target.is_file() and target.read_bytes() == text):
        with replacing(target) as temporary, writing(target):
            temporary.write_bytes(text)
