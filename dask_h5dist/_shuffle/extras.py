"""What the inputs hold besides rows, and how much of it the output can keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dask_h5dist._hdf5.attrs import Encoded
from dask_h5dist._inputs.concat import same_arrays
from dask_h5dist._inputs.container import N_EXAMPLES, Container
from dask_h5dist._inputs.discover import Inputs
from dask_h5dist._inputs.inventory import Inventory
from dask_h5dist._io import storage
from dask_h5dist._model.arguments import some
from dask_h5dist._model.attributes import ROOT, Attrs, attr_label
from dask_h5dist._model.compatibility import common_attrs
from dask_h5dist._model.labels import indexes_left_out, with_time_zone
from dask_h5dist._model.source import Source

PARAMETERS = "data_params.json"


@dataclass(slots=True)
class Extras:
    attrs: Attrs = field(default_factory=dict)  # By owner.
    statics: dict[str, Source] = field(default_factory=dict)
    parameters: Path | None = None  # The `data_params.json` to copy.
    warnings: list[str] = field(default_factory=list)

    def leave_out(self, what: str, names: Sequence[object]) -> None:
        if names:
            self.warnings.append(f"The shuffle leaves out {what}: {some(names)}.")


def _attrs_of(entry: Container, names: Sequence[str]) -> Attrs:
    attrs = entry.attrs([ROOT, *names])
    if entry.master:
        return attrs
    # The count of rows describes only the one file.
    return {**attrs, ROOT: {key: value for key, value in attrs[ROOT].items() if key != N_EXAMPLES}}


def _keep_attrs(extras: Extras, inventory: Inventory, *, plain: bool) -> None:
    names = [*inventory.sources, *extras.statics]
    common, differing = common_attrs((e.path, _attrs_of(e, names)) for e in inventory.entries)
    extras.leave_out("attributes that differ between the inputs", differing)
    objects = [
        (o, n) for o, own in common.items() for n, v in own.items() if plain and isinstance(v, Encoded)
    ]
    extras.leave_out("attributes that only a store can hold", [attr_label(*key) for key in objects])
    for owner, name in objects:
        del common[owner][name]
    extras.attrs = {owner: own for owner, own in common.items() if own}


def _shared_statics(inventory: Inventory) -> Mapping[str, Source]:
    """The static variables that every input, being a store, has alike."""
    statics = {}
    masters = [entry.master for entry in inventory.entries if entry.master]
    if len(masters) < len(inventory.entries):
        return {}
    for name in inventory.others:
        if all(name in master.schema.statics for master in masters):
            first = masters[0].source(name)
            if all(same_arrays(first, master.source(name)) for master in masters[1:]):
                statics[name] = first
    return statics


def _note_lost_labels(extras: Extras, inventory: Inventory, *, plain: bool) -> None:
    masters = [entry.master for entry in inventory.entries if entry.master]
    if not masters:
        return
    first = masters[0]
    # Static variables that are left out have a warning of their own, or `variables=` asks for that.
    statics = set(map(first.full_name, first.schema.statics))
    lost = [n for n in indexes_left_out(first, [*inventory.sources, *extras.statics]) if n not in statics]
    extras.leave_out("coordinates that label what is shuffled", lost)
    if plain or not inventory.entries[0].master:
        zoned = {repr(name) for master in masters for name in with_time_zone(master, inventory.sources)}
        extras.leave_out("the time zones of times, which are in UTC", sorted(zoned))


def _keep_parameters(extras: Extras, inputs: Inputs, output: Path) -> None:
    input_folders = {entry.path.parent for entry in inputs.containers}
    roots = set(inputs.roots)
    between = {
        up for folder in input_folders for up in folder.parents if roots.intersection((up, *up.parents))
    }
    folders = sorted((input_folders | roots | between) - {output}, key=lambda path: (len(path.parts), path))
    texts = {
        path: storage.read_bytes(path) for folder in folders if storage.is_file(path := folder / PARAMETERS)
    }
    first = next(iter(texts), None)
    # One that describes only a part of the data would be wrong about the whole.
    if first and (
        len(set(texts.values())) == 1 or all(folder.is_relative_to(first.parent) for folder in input_folders)
    ):
        extras.parameters = first
        texts = {path: text for path, text in texts.items() if text != texts[first]}
    extras.leave_out("parameter files that differ", list(texts))


def gather_extras(inputs: Inputs, inventory: Inventory, output: Path, *, plain: bool) -> Extras:
    """With `plain`, the output is files for other tools, which hold rows and simple attributes only."""
    extras = Extras(statics={} if plain else dict(_shared_statics(inventory)))
    extras.leave_out("folders that hold an earlier shuffle of the same inputs", inputs.excluded)
    others = [repr(name) for name in inventory.others if name not in extras.statics]
    extras.leave_out("datasets that do not have one entry per row", others)
    extras.leave_out("groups, which have rows of their own", inventory.groups)
    _note_lost_labels(extras, inventory, plain=plain)
    _keep_attrs(extras, inventory, plain=plain)
    _keep_parameters(extras, inputs, output)
    return extras


def copy_parameters(source: Path | None, folder: Path) -> None:
    if source is None:
        return
    text, target = storage.read_bytes(source), folder / PARAMETERS
    if not (storage.is_file(target) and storage.read_bytes(target) == text):
        storage.put_bytes(target, text)
