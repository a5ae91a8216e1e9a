"""From the path that a user gives to the files of a run."""

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._inputs.discover import match_glob
from dask_h5dist._io import storage
from dask_h5dist._model.names import natural_key
from dask_h5dist._model.urls import require_local
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError, DamagedError, FormatError, NotFoundError
from dask_h5dist.xfel._files import RunFile, has_layout, read_run_file

_FILE_NAME = re.compile(r"[A-Z]+-R(\d{4,})-\w+-S\d{5}\.h5")
_SEQUENCE = re.compile(r"-S(\d{5})\.h5$")


def sequence_of(path: Path) -> tuple[str, int]:
    """What the sequence files of one aggregator have in common, and the number of this one."""
    match = _SEQUENCE.search(str(path))
    return (match.string[: match.start()], int(match[1])) if match else (str(path), 0)


def run_numbers(paths: Iterable[Path]) -> list[int]:
    """The runs that files belong to, as far as their names tell."""
    return sorted({int(match[1]) for path in paths if (match := _FILE_NAME.fullmatch(path.name))})


def _in_folder(folder: Path) -> list[Path]:
    names = [
        name for name in storage.list_folder(folder) if name.endswith(".h5") and not name.startswith(".")
    ]
    kept = (name for name in names if not name.lower().endswith("overview.h5"))
    return [folder / name for name in sorted(kept, key=natural_key)]


def is_run(path: str | os.PathLike[str]) -> bool:
    """Whether a path is the folder of a European XFEL run, or one file of such a run.

    It opens at most one file and raises nothing. A folder counts as soon as a file in it is named like
    ``RAW-R0001-DA01-S00000.h5``, so that `open_run` can report what is wrong with a damaged run.

    Examples
    --------
    >>> from extra_data.tests.make_examples import make_fxe_da_file
    >>> make_fxe_da_file("RAW-R0001-DA01-S00000.h5")
    >>> h5d.xfel.is_run("."), h5d.xfel.is_run("nowhere")
    (True, False)
    """
    try:
        candidate = Path(os.path.expanduser(os.fsdecode(path)))
        if storage.is_folder(candidate):
            paths = _in_folder(candidate)
            if any(_FILE_NAME.fullmatch(entry.name) for entry in paths):
                return True
            candidate = paths[0] if paths else candidate
        if not storage.is_file(candidate):
            return False
        with open_ordinary(candidate) as file:
            return has_layout(file)
    except (OSError, TypeError, ValueError):
        return False


def _expand(given: Any) -> list[Path]:
    if not isinstance(given, str | bytes | os.PathLike):
        raise ArgumentError(
            f"Cannot open {given!r:.80} as a run; expected the path of its folder, or of its files. "
            "Proposal and run numbers are not looked up."
        )
    require_local(given, "an XFEL run")
    name = os.path.expanduser(os.fsdecode(given))
    path = Path(name).absolute()
    if storage.is_folder(path):
        if not (paths := _in_folder(path)):
            raise NotFoundError(f"{path} holds no .h5 file of a run; expected a folder such as raw/r0001.")
        return paths
    if storage.is_taken(path):
        return [path]
    if not (names := match_glob(name)):
        raise NotFoundError(f"No run folder or file is at {path}; check the path.")
    return [entry for match in names for entry in _expand(match)]


def _list_paths(given: Any, include: str) -> list[Path]:
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    paths = [path for item in (given if several else [given]) for path in _expand(item)]
    if not paths:
        raise ArgumentError("The list of files is empty; expected at least one path.")
    if not isinstance(include, str):
        raise ArgumentError(f"include={include!r}; expected a pattern for file names, such as '*AGIPD*'.")
    # A file that is named twice must not give its rows twice.
    chosen = {storage.real_path(path): path for path in paths if fnmatch.fnmatchcase(path.name, include)}
    if not chosen:
        raise NotFoundError(f"include={include!r} matches no file; the first of them is {paths[0]}.")
    return list(chosen.values())


def read_files(given: Any, include: str, skip_unreadable: bool) -> tuple[list[RunFile], dict[Path, str]]:
    """The files of a run, and why each skipped one was skipped."""
    files, skipped = [], {}
    for path in _list_paths(given, include):
        try:
            files.append(read_run_file(path))
        except (DamagedError, FormatError) as error:
            if not skip_unreadable:
                raise type(error)(f"{error} To go on without it, pass skip_unreadable=True.") from error
            skipped[path] = str(error)
    if not files:
        raise DamagedError(f"No file of the run can be read. {next(iter(skipped.values()))}")
    for reason in skipped.values():
        warn(f"A file of the run is skipped: {reason}")
    # An overview repeats the data of the files beside it.
    return [file for file in files if not file.is_overview] or files, skipped
