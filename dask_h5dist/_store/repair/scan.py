"""Finding the partitions of a store whose master is lost, among the files in its folder."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dask_h5dist._hdf5.handles import H5PY_ERRORS
from dask_h5dist._hdf5.index import read_index
from dask_h5dist._hdf5.open import open_from_blob, says_nothing_of_file
from dask_h5dist._hdf5.records import parse_record, read_stamp
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._io import storage
from dask_h5dist._io.base import Expect
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import SKERCH, Manifest, job_of
from dask_h5dist._model.names import Template
from dask_h5dist._store.garbage import job_tokens
from dask_h5dist._store.repair.infer import Span, Survivor
from dask_h5dist._store.transaction import token_of
from dask_h5dist.errors import ArgumentError, DamagedError, FormatError, NotFoundError

_PARTITION_NAME = re.compile(r"^[^.].*[0-9]-[0-9]|^[0-9]+-[0-9]|\.part$", re.DOTALL)
_MANIFEST_START = re.compile(rb'[0-9] [0-9a-f]{8} (?=\{"store":)')
_MAX_MASTER_BYTES = 256 << 20  # Anything larger is a merged file, and not worth searching.


class Identity(NamedTuple):
    store: str
    tag: str


class Place(NamedTuple):
    """What a usual name says of a partition."""

    number: int  # Of its set.
    rows: Span


@dataclass(frozen=True, slots=True)
class Scan:
    """The files of a folder that might be partitions, hidden ones too, each by its name."""

    folder: Path
    listing: list[str]
    headers: dict[str, Header] = field(default_factory=dict)
    # Of every file with a header, and of those whose index is all that can be read.
    identities: dict[str, Identity] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)  # Sound HDF5 files without a header.

    def template(self) -> Template:
        """The template of the only store that has partitions, or else copies of its master, here."""
        found = {h.template.text for name, h in self.headers.items() if h.template.is_usual_name(name)}
        copies = (re.fullmatch(r"\.(.*)[0-9a-f]{16}(.*)\.master", name) for name in self.listing)
        found = found or {f"{match[1]}{{}}{match[2]}" for match in copies if match}
        if len(found) > 1:
            raise ArgumentError(f"{self.folder} holds several stores; choose one of {sorted(found)}.")
        if not found:
            raise no_partitions_error(self.folder)
        return Template(found.pop())

    def visible(self, template: Template) -> dict[str, Identity]:
        return {name: each for name, each in self.identities.items() if template.is_usual_name(name)}

    def hidden(self, template: Template) -> dict[str, str]:
        """The hidden and staged names by tag, whether or not their files can be read."""
        return {tag: name for name in self.listing if (tag := template.tag_in(name))}

    def tokens(self, template: Template) -> tuple[str, ...]:
        """How the tags begin of the jobs and transactions that have not cleaned up after themselves."""
        return job_tokens(self.folder / template.master, self.listing)


@dataclass(frozen=True, slots=True)
class FoundPartitions:
    store: str
    survivors: dict[int, list[Survivor]]  # By set.
    unreadable: dict[int, dict[Span, str]]  # By set, and by the rows in their names.


def no_partitions_error(place: Path) -> NotFoundError:
    return NotFoundError(
        f"{place} has no readable partition that dask-h5dist wrote, so no master can be rebuilt; check the "
        "path. The parts of skerch's own datasets have no header: `h5dist convert` joins a list of them."
    )


@contextmanager
def unless_damaged() -> Iterator[None]:
    """Leave the `with` block silently on damage. A file of a later release is not lost, and still raises."""
    try:
        yield
    except H5PY_ERRORS as error:
        if isinstance(error, FormatError) or says_nothing_of_file(error):
            raise


@fetching
def _examine(found: Scan, name: str) -> None:
    """Records lie in HDF5's checksummed structures, so this never parses its heap of strings."""
    path = found.folder / name
    with unless_damaged(), storage.open_blob(path) as blob:
        if (index := read_index(blob, path)) and "rows" in index.stamp:
            found.identities[name] = Identity(index.stamp["store"], index.stamp["tag"])
        with open_from_blob(blob) as file:
            stamp = read_stamp(file, path)
        if stamp.get("store", SKERCH) == SKERCH or "revision" in stamp:
            found.foreign.append(name)
        else:
            header = found.headers[name] = Header.from_json(stamp)
            found.identities[name] = Identity(header.store, header.tag)
        return
    found.unreadable.append(name)


@remembering()
def scan(folder: Path) -> Scan:
    found = Scan(folder, sorted(storage.list_folder(folder)))
    storage.foresee((folder / name for name in found.listing if _PARTITION_NAME.search(name)), Expect.HDF5)
    for name in found.listing:
        if _PARTITION_NAME.search(name) and not storage.is_folder(folder / name):
            _examine(found, name)
    return found


def salvaged_manifest(path: Path) -> Manifest | None:
    """The manifest in a master that HDF5 cannot open, if its text is still whole."""
    if not storage.is_file(path) or storage.size(path) > _MAX_MASTER_BYTES:
        return None
    raw = storage.read_bytes(path)
    text = raw.decode("latin-1")
    # An earlier revision may linger in HDF5's free space, before the last.
    for match in reversed(list(_MANIFEST_START.finditer(raw))):
        try:
            _, end = json.JSONDecoder().raw_decode(text, match.end())
            return Manifest.from_json(parse_record(raw[match.start() : end], "manifest", path))
        except FormatError:
            raise  # A master inferred from the partitions would lack what the later release put there.
        except (ValueError, TypeError, KeyError, RecursionError):
            continue
    return None


def _place(template: Template, name: str, number: str = "[0-9]+") -> Place | None:
    middle = f"(?:s([0-9]+)_)?({number})-({number})(?:_[0-9-]+)*"
    match = re.fullmatch(middle.join(map(re.escape, template.text.split("{}"))), name)
    return Place(int(match[1] or 0), (int(match[2]), int(match[3]))) if match else None


def _owner(found: Scan, template: Template) -> str:
    """The ID of the store that most partitions belong to."""
    owners = Counter(
        header.store
        for name, header in found.headers.items()
        if header.template == template and template.is_usual_name(name)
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


def _adopt_committed(found: Scan, template: Template, survivors: dict[int, list[Survivor]]) -> None:
    """Add the partitions that a crash has kept from getting their usual names.

    A file gets its usual name only after the commit, so one such file proves that its job was committed.
    Once the job's plan is gone, though, its hidden files are those that later versions have replaced.
    """
    hidden, tokens = found.hidden(template), found.tokens(template)
    named = {each.header.tag for own in survivors.values() for each in own}
    numbers = {(each.job, *each.header.schema.variables): n for n, own in survivors.items() for each in own}
    half_named = {token_of(tag) for tag in named if tag in hidden}
    for tag, name in hidden.items():
        header = found.headers.get(name)
        if header is None or header.tag != tag or tag in named or header.start is None:
            continue
        number = numbers.get((job_of(tag), *header.schema.variables))
        if number is not None and (tag.startswith(tokens) or not name.startswith(".")):
            survivors[number].append(Survivor(header.start, name, header))
        elif token_of(tag) in half_named:
            raise DamagedError(
                f"A change to {found.folder} stopped before {name} had its usual name, so the partitions "
                "may mix two versions. Restore the hidden copies of the master, or give that file its name."
            )


def find_partitions(found: Scan, template: Template) -> FoundPartitions:
    result = FoundPartitions(_owner(found, template), {}, {})
    for name, header in found.headers.items():
        if header.store == result.store and (place := _place(template, name)):
            start, stop = place.rows
            if stop - start == header.rows and header.start in (None, start):
                result.survivors.setdefault(place.number, []).append(Survivor(start, name, header))
    if not result.survivors:
        raise no_partitions_error(found.folder / template.text)
    _adopt_committed(found, template, result.survivors)
    for name in found.unreadable:
        # Our numbers always have a leading zero, which tells them from names such as run_2019-2020.h5.
        place = _place(template, name, "0[0-9]+")
        if place and place.rows[0] < place.rows[1]:
            result.unreadable.setdefault(place.number, {})[place.rows] = name
    return result
