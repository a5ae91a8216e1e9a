"""8 GiB through `dask scheduler` and two `dask worker` processes of 1 GiB each."""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import dask.array as da
import measure
import workloads
from distributed import Client
from measure import MIB, clear, table, workspace

import dask_h5dist as h5d

BLOCKS, BLOCK_ROWS = 256, 64


@contextlib.contextmanager
def command(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    loopback = [
        "--host",
        "127.0.0.1",
        "--protocol",
        "tcp",
        "--dashboard-address",
        "127.0.0.1:0",
        "--no-dashboard",
    ]
    line = [sys.executable, "-m", "dask", *map(str, arguments), *loopback]
    with subprocess.Popen(line, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def make_block(block_id):
    if not hasattr(workloads, "block"):  # Made once per worker, so that storing is what gets timed.
        workloads.block = workloads.frames(BLOCK_ROWS)
    return workloads.block + block_id[0]


def client_bytes():
    """All that this process has read from files and written to them."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["rchar"]) + int(counters["wchar"])


def network_bytes():
    """What the client's connections have received and sent, by the kernel's count."""

    total = 0
    for name in os.listdir("/proc/self/fd"):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as link,
        ):
            info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += sum(struct.unpack_from("QQ", info, 120))  # tcpi_bytes_acked and tcpi_bytes_received.
    return total


def main():
    x = da.map_blocks(make_block, chunks=((BLOCK_ROWS,) * BLOCKS, 512, 512), meta=workloads.frames(1)[:0])
    with workspace() as folder, contextlib.ExitStack() as stack:
        path, address = folder / "x", ["--scheduler-file", folder / "scheduler.json"]
        stack.enter_context(command("scheduler", "--port", 0, *address))
        for _ in range(2):
            stack.enter_context(command("worker", "--nthreads", 1, "--memory-limit", "1GiB", *address))
        client = stack.enter_context(Client(scheduler_file=str(address[1])))
        client.wait_for_workers(2)
        workers = client.run(os.getpid)
        jobs = {
            "store": partial(h5d.store, x, path),
            "load + max": lambda: h5d.load(path).max().compute(),
            "merge": partial(h5d.merge, path, folder / "x.h5"),
            "shuffle": partial(h5d.shuffle, path, folder / "mixed"),
        }
        rows = []
        for name, job in jobs.items():
            client.run(measure.reset_peak)
            before, start = client_bytes() + network_bytes(), time.perf_counter()
            job()
            seconds, moved = time.perf_counter() - start, client_bytes() + network_bytes() - before
            highest = max(client.run(measure.peak).values())
            restarts = len(set(client.run(os.getpid).values()) - set(workers.values()))
            rows.append([name, f"{seconds:.1f}", f"{highest / MIB:.0f}", restarts, f"{moved / MIB:.1f}"])
            clear(folder / "x.h5")
    header = ["job", "seconds", "a worker's peak, MiB", "restarts", "through the client, MiB"]
    table("8 GiB on two workers of 1 GiB", header, rows)


if __name__ == "__main__":
    main()
