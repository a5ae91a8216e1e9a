"""The token that says which job made a shuffle's output, and finding inputs that are no such output."""

import re
from pathlib import Path
from typing import Any

from dask_h5dist._hdf5.open import open_self_contained, unless_unreadable
from dask_h5dist._hdf5.records import read_record
from dask_h5dist._inputs.discover import Inputs, find_inputs
from dask_h5dist._inputs.folders import UNFINISHED
from dask_h5dist._io import storage
from dask_h5dist._store.locate import find_master

SHARD_NAME = re.compile(r"data-[0-9]{5,}\.h5")
SHARD_RECORD = "_h5dist_shuffle"

_PREFIX, _NESTED = "shuffle-", "-nested"


def make_token(digest: str, *, nested: bool) -> str:
    """`nested` marks an output that lies among its own inputs, so that it is not taken for more of them."""
    return _PREFIX + digest + (_NESTED if nested else "")


def is_shuffle(token: str) -> bool:
    return token.startswith(_PREFIX)


def shard_record(path: Path) -> dict[str, Any]:
    """The `token` and `index` of a shard; empty if it is absent, unreadable or not ours."""
    with unless_unreadable(), open_self_contained(path) as file:
        return read_record(file, SHARD_RECORD, path) or {}
    return {}


def _holds_nested_output(folder: Path) -> bool:
    try:
        token = storage.read_bytes(folder / UNFINISHED).decode(errors="replace").partition("\n")[0]
    except FileNotFoundError:
        if shards := [name for name in storage.list_folder(folder) if SHARD_NAME.fullmatch(name)]:
            records = (shard_record(folder / name) for name in sorted(shards)[:2])  # One may be damaged.
            token = next(filter(None, records), {}).get("token", "")
        else:
            token = master.group.token if (master := find_master(folder)) else ""
    return is_shuffle(token) and token.endswith(_NESTED)


def find_training_inputs(given: Any, output: Path | None = None) -> Inputs:
    """The inputs of `shuffle` and `training`. `output` is the folder that the caller is about to write to.

    A list is sorted too, since it has often come from the file system.
    """
    is_nested = output and storage.is_folder(output) and _holds_nested_output(output)
    inputs = find_inputs(
        list(given) if isinstance(given, set | frozenset) else given,
        recursive=True,
        sort=True,
        allow_repeats=False,
        exclude=_holds_nested_output,
        ignore=output if is_nested else None,
    )
    inputs.excluded = [folder for folder in inputs.excluded if folder != output]
    return inputs
