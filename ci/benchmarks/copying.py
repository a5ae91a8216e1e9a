"""`copy` against h5repack, on a file of detector frames."""

import os
import shutil
import subprocess
from functools import partial

import h5py
import workloads
from measure import MIB, at_least, clear, in_turns, size_of, table, targets, workspace

import dask_h5dist as h5d

ROWS = 512


def h5repack(source, out, *options):
    subprocess.run(["h5repack", *options, source, out], check=True)
    os.sync()  # Our copy is durable when it returns.


def main():
    if not shutil.which("h5repack"):
        raise SystemExit("This benchmark needs h5repack, which Debian has in hdf5-tools.")
    rows, ratios = [], []
    with workspace() as folder:
        plain, packed, out = folder / "plain.h5", folder / "packed.h5", folder / "out.h5"
        with h5py.File(plain, "w") as file:
            file.create_dataset("entry/frames", data=workloads.frames(ROWS), chunks=(1, 512, 512))
        h5d.copy(plain, packed, compression="gzip")
        to_gzip = {"compression": "gzip"}, ["-f", "SHUF", "-f", "GZIP=1"]
        cases = {
            "uncompressed to gzip": (plain, *to_gzip),
            "gzip, to other chunks": (packed, {"chunks": (16, 128, 128)}, ["-l", "CHUNK=16x128x128"]),
            "gzip, as it is": (packed, {}, []),
        }
        for name, (source, ours, theirs) in cases.items():
            jobs = {
                "h5dist": partial(h5d.copy, source, folder / "ours.h5", **ours),
                "h5repack": partial(h5repack, source, out, *theirs),
            }
            outputs = {"h5dist": folder / "ours.h5", "h5repack": out}
            found = in_turns(
                {who: (job, partial(clear, outputs[who])) for who, job in jobs.items()}, patience=6
            )
            sizes = [f"{size_of(path) / MIB:.0f}" for path in outputs.values()]
            rows.append([name, *(f"{seconds:.2f}" for seconds, _ in found.values()), *sizes])
            ratios.append(found["h5repack"][0] / found["h5dist"][0])
    header = ["frames", "h5dist, s", "h5repack, s", "h5dist, MiB", "h5repack, MiB"]
    table(f"Copying {ROWS // 2} MiB of frames; gzip is level 1 after a shuffle", header, rows)
    targets("Targets for copy", [at_least("frames to gzip: speed / h5repack", ratios[0], 8)])


if __name__ == "__main__":
    main()
