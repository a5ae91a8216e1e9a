"""Other operating systems, as far as this one can stand in for them."""

import errno
import ntpath
import os
import subprocess
import sys
from types import SimpleNamespace

import fsspec
import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist._inputs import discover, folders
from dask_h5dist._io import system
from dask_h5dist.training import Samples

WITHOUT_POSIX = """
import errno, fcntl, glob, importlib, io, os, pkgutil, subprocess, sys
from concurrent.futures import ThreadPoolExecutor

# These go by the name of the system, which stays.
import dask.array as da, distributed, h5py, numpy as np, psutil, xarray as xr

for name in '''pread preadv pwrite pwritev readv writev fork register_at_fork kill statvfs fstatvfs
    posix_fadvise posix_fallocate memfd_create O_DIRECTORY sched_getaffinity getuid fdatasync sync'''.split():
    vars(os).pop(name, None)
if hasattr(os, "process_cpu_count"):  # As Python defines it where there is no sched_getaffinity.
    os.process_cpu_count = os.cpu_count
sys.modules.update(resource=None, fcntl=None, pwd=None, grp=None)
os.supports_fd.discard(os.utime)


def refuse(owner, name, error, condition):
    def call(*args, original=getattr(owner, name), **options):
        if condition(*args, **options):
            raise error
        return original(*args, **options)

    setattr(owner, name, call)


def is_open(*paths, **_):
    links = {os.path.realpath(link) for link in glob.glob("/proc/self/fd/*")}
    return any(os.path.abspath(path) in links and os.path.isfile(path) for path in paths)


# What Windows refuses. Python's own `rmtree` opens folders only where it can.
refuse(os, "open", PermissionError(), lambda path, *_, **__: (
    os.path.isdir(path) and sys._getframe(2).f_globals["__name__"].startswith("dask_h5dist")))
refuse(os, "fsync", OSError(errno.EBADF, ""), lambda fd: not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE)
refuse(os, "rename", FileExistsError(), lambda _, target: os.path.lexists(target))
for name in ("rename", "replace", "unlink"):
    refuse(os, name, AssertionError(f"{name} of an open file"), is_open)
refuse(os, "utime", TypeError(), lambda file, **_: isinstance(file, int))
refuse(subprocess, "Popen", AssertionError("pass_fds"), lambda *_, pass_fds=(), **__: pass_fds)

import dask_h5dist as h5d

for module in pkgutil.walk_packages(h5d.__path__, "dask_h5dist."):
    if not module.name.endswith(("__main__", "_kernel", "s3", "s3_client")):
        importlib.import_module(module.name)

x = np.random.default_rng(0).integers(0, 99, (64, 1 << 13))
words = np.arange(64).astype(str)
s = h5d.store({"x": x[:32], "word": words[:32]}, "run", partition_size=16, chunks={"x": 1})
h5d.store({"x": x[32:], "word": words[32:]}, "run", mode="append")
x[3] = s["x", 3] = -1
assert s.verify() == []
merged = h5d.merge("run", "run.h5")
h5d.to_hdf5(da.from_array(x, (8, -1)), "plain.h5", "x", chunks=(1, 1 << 13))
h5d.to_hdf5(x[:2], "plain.h5", "x", region=np.s_[:2])
h5d.to_netcdf(xr.Dataset({"x": (("t", "y"), da.from_array(x, (16, -1)))}), "x.nc")
with h5py.File("virtual.h5", "w") as file:
    layout = h5py.VirtualLayout(x.shape, "f8")  # HDF5 must convert it.
    layout[:] = h5py.VirtualSource("plain.h5", "x", x.shape)
    file.create_virtual_dataset("x", layout)
with ThreadPoolExecutor(4) as pool:
    paths = ["run", merged, "plain.h5", "x.nc", "virtual.h5"]
    assert all((found == x).all() for found in pool.map(lambda p: h5d.read(p, "x", decomp_threads=4), paths))
for path in ("run/run_ALL.h5", merged, "plain.h5", "x.nc"):
    with h5py.File(path) as file:
        assert (file["x"][:] == x).all()
assert (h5d.read("run", "x", out=h5d.allocate_shared(x.shape, x.dtype), read_procs=2) == x).all()
assert (h5d.read(h5d.shuffle("run", "mixed", seed=1), "word") == words[h5d.permutation(64, 1)]).all()
h5d.objects.dump({"a": 1}, "object.h5")
assert h5d.objects.load("object.h5") == {"a": 1}
"""


def test_without_the_calls_that_only_posix_has(tmp_path):
    # The kernel reads by `pread`, and is not built where that is lacking.
    environment = {**os.environ, "H5DIST_KERNEL": "off"}
    command = [sys.executable, "-c", WITHOUT_POSIX]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("answer", [None, errno.ENOTSUP, errno.EIO])
def test_macos_is_asked_to_empty_the_cache_of_the_drive(tmp_path, monkeypatch, answer):
    full, plain = [], []

    def control(descriptor, command):
        full.append(command)
        if answer:
            raise OSError(answer, os.strerror(answer))

    monkeypatch.setattr(system, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=control))
    monkeypatch.setattr(os, "fsync", plain.append)
    if answer == errno.EIO:
        with pytest.raises(h5d.WriteError):
            h5d.store(np.arange(4), tmp_path / "run")
    else:
        h5d.store(np.arange(4), tmp_path / "run")
    assert set(full) == {51} and len(plain) == (len(full) if answer == errno.ENOTSUP else 0)


def test_no_call_moves_more_bytes_than_macos_allows(tmp_path, monkeypatch):
    def limited(call):
        def checked(descriptor, data, offset):
            assert sum(memoryview(part).nbytes for part in (data if type(data) is list else [data])) <= 1000
            return call(descriptor, data, offset)

        return checked

    monkeypatch.setattr(system, "_MAX_BYTES", 1000)
    for name in ("preadv", "pwritev", "pwrite"):
        monkeypatch.setattr(os, name, limited(getattr(os, name)))
    values = np.arange(5000)
    assert (h5d.read(h5d.store(values, tmp_path / "run", compression=None)) == values).all()


def test_files_are_found_at_a_url_where_paths_have_backslashes(tmp_path, monkeypatch):
    memory, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    for number, name in enumerate(["a/0-1.h5", "b/1-2.h5"]):
        with h5py.File(tmp_path / "file.h5", "w") as file:
            file["data"] = [number]
        memory.pipe(f"{folder}/{name}", (tmp_path / "file.h5").read_bytes())
    for module in (discover, folders):
        monkeypatch.setattr(module, "os", SimpleNamespace(path=ntpath, fsdecode=os.fsdecode))
    try:
        assert Samples(f"memory://{folder}")[:].tolist() == [0, 1]
    finally:
        memory.rm(folder, recursive=True)
