"""Kill writers at random instants and corrupt random bytes; fail on a lost row or a wrong value.

    python ci/soak.py [--kills 200] [--corruptions 1000] [--seed 0]

Every trial runs in a child process, so that a crash or hang of HDF5 is counted too.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import dask
import h5py
import numpy as np

import dask_h5dist as h5d

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.faults.protocols import PROTOCOLS, Append

HANG_SECONDS = 2  # Of processor time; a sound read takes about a hundredth of that.
OUTCOMES = ("harmless", "detected", "wrong flag", "WRONG VALUE", "OTHER ERROR")


def fork(function, *args):
    """Run a function in a child, whose exit code is its result."""
    if child := os.fork():
        return child
    try:
        os._exit(function(*args) or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(OUTCOMES.index("OTHER ERROR"))


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def call_on_threads(protocol, folder):
    with dask.config.set(scheduler="threads", num_workers=2):
        protocol.call(folder)


def recover(protocol, folder):
    protocol.inspect(folder)
    if not (isinstance(protocol, Append) and protocol.has_returned(folder)):
        protocol.again(folder)
    protocol.finished(folder)


def kills(root, count, rng):
    protocols, durations, tally = {name: kind(4, 5, 2000) for name, kind in PROTOCOLS.items()}, {}, Counter()
    folder = root / "work"
    for name, protocol in protocols.items():
        (root / name).mkdir()
        protocol.prepare(root / name)
        shutil.copytree(root / name, folder)
        start = time.monotonic()
        protocol.call(folder)
        durations[name] = 2 * (time.monotonic() - start)
        shutil.rmtree(folder)
    while tally.total() < count:
        name = list(protocols)[tally.total() % len(protocols)]
        shutil.copytree(root / name, folder)
        child = fork(call_on_threads, protocols[name], folder)
        time.sleep(delay := rng.uniform(0, durations[name]))
        os.kill(child, signal.SIGKILL)
        if (code := wait(child)) == 0:
            durations[name] = delay  # Too late to count as a kill.
        else:
            sound = code == -signal.SIGKILL and wait(fork(recover, protocols[name], folder)) == 0
            tally[name, "recovered" if sound else "FAILED"] += 1
        shutil.rmtree(folder)
    return tally


def judge(path, columns, flags):
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    outcome = "harmless"
    for name, values in columns.items():
        try:
            found = h5d.read(path, name)
        except h5d.H5DistError:
            outcome = "detected"
            continue
        if found.dtype != values.dtype or not np.array_equal(found, values):
            return OUTCOMES.index("WRONG VALUE")
    try:
        if not np.array_equal(h5d.Store(path).flags(), flags):
            outcome = "wrong flag"
    except h5d.H5DistError:
        outcome = "detected"
    return OUTCOMES.index(outcome)


def outcome_of(path, columns, flags):
    code = wait(fork(judge, path, columns, flags))
    return "hang" if code == -signal.SIGPROF else "crash" if code < 0 else OUTCOMES[code]


def sample_stores(root):
    x = np.random.default_rng(0).integers(0, 4000, (16, 400), "u2")
    numbers, same = {"data": x}, np.full(16, "OK")
    text = {"data": x[:, :20], "text": np.array([f"row {row} " * 30 for row in range(16)])}
    for name, columns, codec, flags in (
        ("gzip", numbers, "gzip", same),
        ("zstd", numbers, "zstd", same),
        ("lzf", numbers, "lzf", same),
        ("uncompressed", numbers, None, same),
        ("strings", text, "gzip", same),
        ("mixed flags", numbers, "gzip", np.array(["OK", "saturated"] * 8)),
    ):
        options = {"partition_size": 8, "chunks": 2, "compression": codec, "flags": flags, "ids": x[:, 0]}
        yield name, h5d.store(columns, root / name, **options), columns, flags


def corruptions(root, count, rng):
    stores, tally = list(sample_stores(root)), Counter()
    for trial in range(count):
        name, s, columns, flags = stores[trial % len(stores)]
        path = rng.choice(s.partitions).path
        original = path.read_bytes()
        corrupt = bytearray(original)
        corrupt[rng.randrange(len(corrupt))] ^= rng.randrange(1, 256)
        path.write_bytes(corrupt)
        tally[name, outcome_of(s.path, columns, flags)] += 1
        path.write_bytes(original)
    return tally


def blind_spots(root):
    """Damage aimed at what has no checksum, which random bytes of partitions seldom or never hit."""
    stores, tally = {name: rest for name, *rest in sample_stores(root)}, Counter()

    def strike(label, store, path, change):
        original = path.read_bytes()
        path.write_bytes(change(original))
        tally[label, outcome_of(path if h5d.Store(store[0].path).merged else store[0].path, *store[1:])] += 1
        path.write_bytes(original)

    store = stores["mixed flags"]
    strike("text of a flag", store, store[0].partitions[0].path, lambda b: b.replace(b"satur", b"Satur", 1))
    path = store[0].partitions[0].path
    heap = path.read_bytes().index(b"GCOL")
    for at in range(heap, heap + 64):
        strike(
            "start of the string heap",
            store,
            path,
            lambda b, at=at: b[:at] + bytes([b[at] ^ 0x55]) + b[at + 1 :],
        )
    store = stores["uncompressed"]
    merged = h5d.merge(store[0].path)
    with h5py.File(merged) as file:
        first, second = (file["data"].id.get_chunk_info(n) for n in range(2))
    start, stop = first.byte_offset, first.byte_offset + first.size
    strike("zeroed chunk, merged", store, merged, lambda b: b[:start] + bytes(first.size) + b[stop:])
    addresses = [info.byte_offset.to_bytes(8, "little") for info in (first, second)]
    at = merged.read_bytes().index(addresses[0], merged.read_bytes().index(b"TREE\x01"))
    strike("chunk address, merged", store, merged, lambda b: b[:at] + addresses[1] + b[at + 8 :])
    return tally


def report(title, tally):
    print(f"{title}: {tally.total()}")
    for name in dict.fromkeys(name for name, _ in tally):
        counts = (f"{count} {outcome}" for (other, outcome), count in sorted(tally.items()) if other == name)
        print(f"  {name:26}{', '.join(counts)}", flush=True)
    return any(outcome.isupper() for _, outcome in tally)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--corruptions", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    # No threads in this process, which forks.
    with tempfile.TemporaryDirectory() as folder, dask.config.set(scheduler="sync"):
        root = Path(folder)
        failed = report("Kills", kills(root, options.kills, rng))
        failed |= report("Corrupt bytes", corruptions(root / "bytes", options.corruptions, rng))
        report("Known blind spots", blind_spots(root / "aimed"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
