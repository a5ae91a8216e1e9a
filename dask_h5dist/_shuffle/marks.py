"""How the output of a shuffle says which job made it."""

import re
from pathlib import Path
from typing import Any

from dask_h5dist._hdf5.open import open_self_contained, unless_unreadable
from dask_h5dist._hdf5.records import read_record
from dask_h5dist._io import storage
from dask_h5dist._store.locate import find_master

SHARD_NAME = re.compile(r"data-[0-9]{5,}\.h5")
SHARD_RECORD = "_h5dist_shuffle"
# Shards get their names one by one. Meanwhile this text file makes any reader of `*.h5` fail.
UNFINISHED = "UNFINISHED-shuffle.h5"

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


def holds_nested_output(folder: Path) -> bool:
    try:
        token = storage.read_bytes(folder / UNFINISHED).decode(errors="replace").partition("\n")[0]
    except FileNotFoundError:
        if shards := [name for name in storage.list_folder(folder) if SHARD_NAME.fullmatch(name)]:
            records = (shard_record(folder / name) for name in sorted(shards)[:2])  # One may be damaged.
            token = next(filter(None, records), {}).get("token", "")
        else:
            token = master.manifest.token if (master := find_master(folder)) else ""
    return is_shuffle(token) and token.endswith(_NESTED)
