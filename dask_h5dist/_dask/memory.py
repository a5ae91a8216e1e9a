"""How much memory one task may fill, on whichever scheduler is in force."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import dask
import dask.local
import psutil
from dask.utils import parse_bytes

from dask_h5dist._dask.run import client_of, local_threads, resolve_scheduler
from dask_h5dist._io import disk
from dask_h5dist.errors import ArgumentError


def _cgroup_files(root: Path) -> Iterator[Path]:
    """The limits of our cgroup and of those above it. A batch system sets them deep in the tree.

    psutil knows no cgroups, and `distributed.system.memory_limit` reads only the root one.
    """
    lines = ["0::/", "0:memory:/"]
    with suppress(OSError):
        lines += disk.read_system_file(root / "proc/self/cgroup").decode().splitlines()
    for line in lines:
        _, controllers, place = line.split(":", 2)
        group = Path(place.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield from (root / "sys/fs/cgroup" / folder / name for name in ("memory.max", "memory.high"))
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes"


def machine_memory(root: Path = Path("/")) -> int:
    """The bytes that this process and its siblings may use."""
    limits = [int(psutil.virtual_memory().total)]
    for path in _cgroup_files(root):
        with suppress(OSError, ValueError):  # No such limit, or the word "max".
            limits.append(int(disk.read_system_file(path)))
    return min(limits)


def _least_on_cluster(client: Any) -> int:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    if not workers:
        raise ArgumentError(
            "memory_limit is a fraction of a worker's memory, but the cluster has no workers yet; "
            "call client.wait_for_workers(1), or give a size such as memory_limit='500MB'."
        )
    threads: Counter[str] = Counter()
    for worker in workers.values():
        threads[worker["host"]] += worker["nthreads"]
    shares = [w["memory_limit"] // w["nthreads"] for w in workers.values() if w["memory_limit"]]
    if unlimited := [address for address, worker in workers.items() if not worker["memory_limit"]]:
        found = client.run(machine_memory, workers=unlimited)
        shares += [memory // threads[workers[address]["host"]] for address, memory in found.items()]
    return int(min(shares))


def thread_memory() -> int:
    """The least memory that a worker thread has."""
    if (client := client_of(None)) is not None:
        return _least_on_cluster(client)
    if resolve_scheduler(None) is dask.local.get_sync:
        return machine_memory()
    pool = getattr(dask.config.get("pool", None), "_max_workers", None)
    return machine_memory() // int(pool or local_threads())


def limit_in_bytes(limit: Any) -> int:
    """A `memory_limit` argument: a size, or a float up to 1, which is a fraction of `thread_memory`."""
    size = 0
    if isinstance(limit, str):
        with suppress(ArgumentError):
            size = parse_size(limit, "memory_limit")
    elif isinstance(limit, Real) and not isinstance(limit, bool) and 0 < float(limit) < math.inf:
        is_fraction = float(limit) <= 1 and not hasattr(limit, "__index__")
        size = max(1, int(float(limit) * (thread_memory() if is_fraction else 1)))
    if size < 1:
        raise ArgumentError(
            f"memory_limit={limit!r}; expected a size such as '2GB' or 2_000_000, or a fraction such as 0.25."
        )
    return size


def parse_size(value: Any, name: str) -> int:
    """A number of bytes, given as a number or as text such as "2 GiB"."""
    try:
        size = 0 if isinstance(value, bool) else int(parse_bytes(value) if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        size = 0
    if size < 1 or (isinstance(value, str) and not any(map(str.isdigit, value))):
        raise ArgumentError(
            f"{name}={value!r}; expected a positive number of bytes, or text such as '2 GiB'."
        )
    return size
