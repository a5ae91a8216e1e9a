"""Finding the partitions of a store whose master is lost, among the files in its folder."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from dask_h5dist._hdf5.open import H5PY_ERRORS, is_exhaustion, open_self_contained
from dask_h5dist._hdf5.records import parse_record, read_stamp
from dask_h5dist._io import storage
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import SKERCH, Manifest, block_of, job_of
from dask_h5dist._model.names import Template
from dask_h5dist._store.repair.infer import Survivor
from dask_h5dist.errors import ArgumentError, DamagedError, FormatError, NotFoundError

_PARTITION_NAME = re.compile(r"[0-9]-[0-9]|\.part$")
_MANIFEST_START = re.compile(rb'[0-9] [0-9a-f]{8} (?=\{"store":)')
_MAX_MASTER_BYTES = 256 << 20  # Anything larger is a merged file, and not worth searching.


@dataclass(frozen=True, slots=True)
class Scan:
    """The files of a folder that might be partitions."""

    folder: Path
    headers: dict[str, Header]
    unreadable: list[str]
    foreign: list[str]  # Sound HDF5 files without a header.

    def template(self) -> Template:
        """The template of the only store that has partitions here."""
        found = sorted({h.template.text for name, h in self.headers.items() if h.template.rows_of(name)})
        if len(found) > 1:
            raise ArgumentError(f"{self.folder} holds several stores; choose one of {found}.")
        if not found:
            raise no_partitions_error(self.folder)
        return Template(found[0])


@dataclass(frozen=True, slots=True)
class FoundPartitions:
    survivors: list[Survivor]  # In order.
    unreadable: dict[tuple[int, int], str]  # By the rows in their names.
    unrelated: list[str]  # Named like partitions, but of another store or with other rows.
    staged: list[str]  # Of jobs that are not known to have been committed.


def no_partitions_error(place: Path) -> NotFoundError:
    return NotFoundError(
        f"{place} has no readable partition that dask-h5dist wrote, so no master can be rebuilt; check the "
        "path. The parts of skerch's own datasets have no header: `h5dist convert` joins a list of them."
    )


def scan(folder: Path) -> Scan:
    found = Scan(folder, {}, [], [])
    for name in sorted(storage.list_folder(folder)):
        if name.startswith(".") or not _PARTITION_NAME.search(name) or storage.is_folder(folder / name):
            continue
        try:
            with open_self_contained(folder / name) as file:
                stamp = read_stamp(file, folder / name)
            if stamp.get("store", SKERCH) == SKERCH:
                found.foreign.append(name)
            else:
                found.headers[name] = Header.from_json(stamp)
        except H5PY_ERRORS as error:
            if isinstance(error, FormatError) or is_exhaustion(error):
                raise
            found.unreadable.append(name)
    return found


def salvaged_manifest(path: Path) -> Manifest | None:
    """The manifest in a master that HDF5 cannot open, if its text is still whole."""
    if not storage.is_file(path) or storage.size(path) > _MAX_MASTER_BYTES:
        return None
    raw = storage.read_bytes(path)
    text = raw.decode("latin-1")
    for match in _MANIFEST_START.finditer(raw):
        try:
            _, end = json.JSONDecoder().raw_decode(text, match.end())
            return Manifest.from_json(parse_record(raw[match.start() : end], "manifest", path))
        except FormatError:
            raise  # A master inferred from the partitions would lack what the later release put there.
        except (ValueError, TypeError, KeyError, RecursionError):
            continue
    return None


def _owner(found: Scan, template: Template) -> str:
    """The ID of the store that most partitions belong to."""
    owners = Counter(
        header.store
        for name, header in found.headers.items()
        if header.template == template and template.rows_of(name)
    )
    if not owners:
        raise no_partitions_error(found.folder / template.text)
    store, count = owners.most_common(1)[0]
    if 2 * count <= owners.total():
        examples = {h.store: name for name, h in found.headers.items() if h.store in owners}
        raise DamagedError(
            f"{found.folder} mixes partitions of {len(owners)} stores, such as {sorted(examples.values())}, "
            "and none has most of them; move away those that do not belong, and repair again."
        )
    return store


def find_partitions(found: Scan, template: Template) -> FoundPartitions:
    store = _owner(found, template)
    own = {name: header for name, header in found.headers.items() if header.store == store}
    survivors = [
        Survivor(rows[0], name, header)
        for name, header in own.items()
        if (rows := template.rows_of(name))
        and rows[1] - rows[0] == header.rows
        and header.start in (None, rows[0])
    ]
    # A file gets its final name only after the commit, so one such file proves that its job was committed.
    committed, tags = {s.job for s in survivors}, {s.header.tag for s in survivors}
    staged = []
    for name, header in found.headers.items():
        job = job_of(header.tag)
        if name == template.staged(job, block_of(header.tag)) and header.tag not in tags:
            if job in committed and header.start is not None:
                survivors.append(Survivor(header.start, name, header))
            else:
                staged.append(name)
    if not survivors:
        raise no_partitions_error(found.folder / template.text)
    adopted = {survivor.name for survivor in survivors}
    # Our numbers always have a leading zero, which tells them from names such as run_2019-2020.h5.
    ours = re.compile("0[0-9]+-0[0-9]+".join(map(re.escape, template.text.split("{}"))))
    named = [(template.rows_of(name), name) for name in found.unreadable if ours.fullmatch(name)]
    return FoundPartitions(
        sorted(survivors, key=lambda survivor: survivor.start),
        {rows: name for rows, name in named if rows and rows[0] < rows[1]},
        [name for name in (*found.headers, *found.foreign) if template.rows_of(name) and name not in adopted],
        staged,
    )
