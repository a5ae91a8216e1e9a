"""`SourceData`: one source of a run, and finding its keys."""

import difflib
from collections.abc import Collection, Sequence
from typing import Any, Self, overload

import h5py

from dask_h5dist._inputs.hdf5_file import ordinary_source
from dask_h5dist._model.dtypes import Array
from dask_h5dist._read.view import View
from dask_h5dist.errors import ArgumentError, UnknownNameError
from dask_h5dist.xfel._files import CONTROL, RunFile, datasets_below, open_or_none
from dask_h5dist.xfel._finding import run_numbers
from dask_h5dist.xfel._key import KeyData
from dask_h5dist.xfel._labels import decoded, holds_strings
from dask_h5dist.xfel._lookup import find_dataset, find_plain
from dask_h5dist.xfel._rows import read_share
from dask_h5dist.xfel._trains import Trains


def suggestion(name: str, known: Collection[str], listing: str) -> str:
    """The end of an error about an unknown name."""
    close = difflib.get_close_matches(name, known, n=3)
    return (f"Did you mean {' or '.join(map(repr, close))}? " if close else "") + f"See {listing}."


class SourceData(Trains):
    """One source, from ``run[source]``. Index it with a key for data, or else to choose trains.

    Attributes
    ----------
    source : str
    section : str
        "CONTROL", "INSTRUMENT", "REDUCTION" or "ERRATA".
    canonical_name : str
        What a legacy name stands for; otherwise the same as `source`.

    Examples
    --------
    >>> from extra_data.tests.make_examples import make_fxe_da_file
    >>> make_fxe_da_file("RAW-R0001-DA01-S00000.h5")
    >>> xgm = h5d.xfel.open_run(".")["SA1_XTD2_XGM/DOOCS/MAIN"]
    >>> "beamPosition.ixPos.value" in xgm.keys()
    True
    >>> xgm["beamPosition.ixPos"].shape
    (400,)
    """

    def __init__(self, source: str, files: Sequence[RunFile], trains: Array, with_suspects: bool) -> None:
        self.source, self._files, self._trains, self._with_suspects = source, files, trains, with_suspects
        self.section, _, self.canonical_name, self._stored = files[0].sources[source]

    def __repr__(self) -> str:
        return f"<SourceData {self.source!r} for {len(self._trains)} trains>"

    def _datasets(self, section: str) -> dict[str, str]:
        """The path below the source for each key. Sequence files with the same groups have the same keys."""
        samples = {
            file.sources[self.source].groups: file
            for file in sorted(self._files, key=lambda file: file.length > 0)
        }
        top = f"{section}/{self._stored}"
        return {
            name.replace("/", "."): name for f in samples.values() for name in datasets_below(f.path, top)
        }

    def keys(self, inc_timestamps: bool = True) -> set[str]:
        """The keys. Without timestamps, those of a control source also lose their ending ".value"."""
        keys = set(self._datasets(self.section))
        if inc_timestamps or self.section != CONTROL:
            return keys
        return {key.removesuffix(".value") for key in keys if key.endswith(".value")}

    @property
    def _endings(self) -> tuple[str, ...]:
        return ("", ".value") if self.section == CONTROL else ("",)

    def _likely_paths(self, key: str) -> list[str]:
        names = ((key + ending).replace(".", "/") for ending in self._endings)
        return [name for name in names if all(name.split("/"))]

    def _find(self, section: str, key: str) -> str | None:
        """The path of a key below the source. Listing all keys is slow, so it comes last."""
        for file in self._files:
            for name in self._likely_paths(key):
                with open_or_none(file.path, f"{section}/{self._stored}/{name}") as node:
                    if isinstance(node, h5py.Dataset) and node.shape:
                        return name
        # The name of a dataset may itself hold a dot.
        dotted = {key: name for key, name in self._datasets(section).items() if "." in name}
        return next((dotted[key + ending] for ending in self._endings if key + ending in dotted), None)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._find(self.section, key) is not None

    @overload
    def __getitem__(self, item: str) -> KeyData: ...
    @overload
    def __getitem__(self, item: Any) -> Any: ...
    def __getitem__(self, item: Any) -> KeyData | Self:
        if not isinstance(item, str):
            return self.select_trains(item)
        top, first = f"{self.section}/{self._stored}/", self._files[0]
        found = find_plain(first.path, [top + name for name in self._likely_paths(item)])
        name = found.name.removeprefix(top) if found else self._find(self.section, item)
        group = "" if name is None or self.section == CONTROL else name.partition("/")[0]
        shares = [
            read_share(
                file,
                self.source,
                group,
                found if found and file is first else find_dataset(file.path, top + name),
            )
            for file in self._files
            if name is not None and group in file.sources[self.source].groups
        ]
        if name is None or not any(share.data for share in shares):
            if self.section == CONTROL and self._find("RUN", item):
                raise UnknownNameError(
                    f"{item!r} of {self.source!r} is recorded only once, at the start; use run_value()."
                )
            hint = suggestion(item, self.keys(inc_timestamps=False), "run[source].keys()")
            raise UnknownNameError(f"The source {self.source!r} has no key {item!r}. {hint}")
        key = name.replace("/", ".")
        return KeyData(self.source, key, self.section, shares, self._trains, self._with_suspects)

    def run_value(self, key: str) -> Any:
        """What a key of a control source was at the start of the run, according to its first file."""
        if len(runs := run_numbers(file.path for file in self._files)) > 1:
            raise ArgumentError(
                f"{self.source!r} comes from the runs {runs}, which have their own run values. Open only one."
            )
        name = self._find("RUN", key)
        if name is None:
            hint = suggestion(key, self._datasets("RUN"), f"the group RUN in {self._files[0].path}")
            raise UnknownNameError(f"The source {self.source!r} has no run value {key!r}. {hint}")
        data = ordinary_source(self._files[0].path, f"RUN/{self._stored}/{name}")
        values = View.of(data, slice(1)).read()
        return (decoded(values) if holds_strings(data.dtype) else values)[0]
