"""Kill writers at random instants and damage files; fail on a lost row, anything misread or a hang.

    python ci/soak.py [--kills 200] [--corruptions 1000] [--seed 0]

Every trial runs in a child process, so that a crash or hang of HDF5 is counted too.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

import dask
import numpy as np

import dask_h5dist as h5d

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.faults.protocols import PROTOCOLS, Append

HANG_SECONDS = 2  # Of processor time; a sound read takes about a hundredth of that.
OUTCOMES = ("harmless", "detected", "WRONG", "OTHER ERROR")
SECTOR = 512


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


def aspects(path, names):
    """All that a reader can ask of a store or merged file, each as a function that returns plain values."""
    asked = {name: partial(h5d.read, path, name) for name in names}
    asked |= {"flags": lambda: h5d.Store(path).flags(), "ids": lambda: h5d.Store(path).ids}
    return asked | {"attributes": lambda: np.array(repr(h5d.Store(path).attrs))}


def judge(path, expected):
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    outcome = "harmless"
    for name, ask in aspects(path, expected).items():
        try:
            found = ask()
        except h5d.H5DistError:
            outcome = "detected"
            continue
        if found is None or found.dtype != expected[name].dtype or not np.array_equal(found, expected[name]):
            return OUTCOMES.index("WRONG")
    return OUTCOMES.index(outcome)


def outcome_of(path, expected):
    code = wait(fork(judge, path, expected))
    return "HANG" if code == -signal.SIGPROF else "CRASH" if code < 0 else OUTCOMES[code]


def sample_stores(root):
    """Each with its label, and with what it must read as."""
    x = np.random.default_rng(0).integers(0, 4000, (16, 400), "u2")
    numbers, attrs = {"data": x}, {"title": "a soak", "gain": 2.5}
    text = {"data": x[:, :20], "text": np.array([f"row {row} " * 30 for row in range(16)])}
    for label, columns, options in (
        ("gzip", numbers, {}),
        ("zstd", numbers, {"compression": "zstd"}),
        ("lzf", numbers, {"compression": "lzf"}),
        ("uncompressed", numbers, {"compression": None}),
        ("strings", text, {}),
        ("mixed flags", numbers, {"flags": np.array(["OK", "saturated"] * 8)}),
        ("grid", numbers, {"partition_size": (8, 200)}),
    ):
        options = {"partition_size": 8, "chunks": 2, "ids": x[:, 0], "attrs": attrs, **options}
        s = h5d.store(columns, root / label, **options)
        s["data", 0] = columns["data"][0]  # So that it has a history, and an edited partition.
        expected = {name: ask() for name, ask in aspects(s.path, columns).items()}
        assert np.array_equal(expected["data"], columns["data"])
        yield label, s, expected


def targets(root):
    """The files to damage, each with its labels, the path to read, and what that must read as."""
    for label, s, expected in sample_stores(root):
        merged = h5d.merge(s.path, root / f"{label}.h5")
        yield "partition", label, [partition.path for partition in s.partitions], s.path, expected
        yield "master", label, [s.master], s.path, expected
        yield "merged file", label, [merged], merged, expected


def changed_byte(data, rng):
    data[rng.randrange(len(data))] ^= rng.randrange(1, 256)


def zeroed_sector(data, rng):
    start = rng.randrange(0, len(data), SECTOR)
    data[start : start + SECTOR] = bytes(len(data[start : start + SECTOR]))


def corruptions(root, count, rng):
    tally, cases = Counter(), itertools.product(list(targets(root)), (changed_byte, zeroed_sector))
    for (kind, label, files, path, expected), damage in itertools.islice(itertools.cycle(cases), count):
        file = rng.choice(files)
        original = file.read_bytes()
        damage(corrupt := bytearray(original), rng)
        file.write_bytes(corrupt)
        outcome = outcome_of(path, expected)
        file.write_bytes(original)
        tally[f"{kind}, {damage.__name__.replace('_', ' ')}", outcome] += 1
        if outcome.isupper():
            place = np.flatnonzero(np.frombuffer(original, "u1") != np.frombuffer(corrupt, "u1"))[:1]
            print(
                f"{outcome}: {kind} of {label}, {damage.__name__} at {place} of {len(original)}", flush=True
            )
    return tally


def report(title, tally):
    print(f"{title}: {tally.total()}")
    for name in dict.fromkeys(name for name, _ in tally):
        counts = (f"{count} {outcome}" for (other, outcome), count in sorted(tally.items()) if other == name)
        print(f"  {name:30}{', '.join(counts)}", flush=True)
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
        failed |= report("Damaged files", corruptions(root / "bytes", options.corruptions, rng))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
