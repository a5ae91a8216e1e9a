"""xarray's own backend tests, imported from the installed package, with our engine or writer put in.

`Reading` has xarray write and "h5dist" open. `Writing` has our `to_netcdf` write and xarray open.
"""

import contextlib
import socket
from pathlib import Path

import pytest
import xarray as xr
from xarray.tests import conftest, test_backends, test_backends_datatree

import dask_h5dist as h5d
from dask_h5dist._netcdf import skeleton

create_test_datatree, simple_datatree = conftest.create_test_datatree, conftest.simple_datatree
time_unit, use_dask = conftest.time_unit, conftest.use_dask
unaligned_datatree_nc = test_backends_datatree.unaligned_datatree_nc

SAMPLES = str(Path(test_backends.__file__).parent)
OPENERS = ("open_dataset", "open_datatree", "open_groups", "load_datatree")

# Tests that do not apply, each with its reason.
NOT_FOR_READING = {
    "test_byte_attrs": "it expects netCDF4's replacement of bytes that are not UTF-8; h5netcdf fails it too",
    "test_compression_encoding[szip]": "it expects netCDF4's details of the filter; h5netcdf fails it too",
    **{
        f"test_compression_encoding[blosc_{codec}]": "as for szip"
        for codec in ("lz", "lz4", "lz4hc", "zlib", "zstd")
    },
    "test_phony_dims_warning": "it expects h5netcdf's warning that its own default has changed",
}
NOT_FOR_WRITING = {"test_open_netcdf3": "it writes netCDF-3, which is not HDF5"}
NOT_FOR_WRITING_TREES = NOT_FOR_WRITING | {
    "test_compute_false": "it opens the file before computing, and ours appears only when it is whole",
}


class Substituting:
    excluded = NOT_FOR_READING

    @pytest.fixture(autouse=True)
    def _prepare(self, request, monkeypatch):
        if reason := self.excluded.get(request.node.name):
            pytest.skip(reason)
        request.config.option.tbstyle = "native"  # The others parse xarray's long modules for each failure.
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It needs the network."))
        self.substitute(monkeypatch)


def with_our_engine(opener):
    def open_with_ours(source, *, engine=None, **options):
        is_sample = str(source).startswith(SAMPLES)  # These are netCDF-3.
        return opener(source, engine=engine if is_sample else "h5dist", **options)

    return open_with_ours


class Reading(Substituting):
    def substitute(self, monkeypatch):
        for name in OPENERS:
            ours = with_our_engine(getattr(xr, name))
            for module in (xr, test_backends, test_backends_datatree):
                monkeypatch.setattr(module, name, ours, raising=False)

    @contextlib.contextmanager
    def open(self, path, **options):
        with xr.open_dataset(path, **options) as dataset:
            yield dataset


def our_to_netcdf(obj, path=None, mode="w", *, filepath=None, **options):
    return h5d.to_netcdf(obj, filepath if path is None else path, mode, **options)


class Writing(Substituting):
    excluded = NOT_FOR_WRITING

    def substitute(self, monkeypatch):
        for kind in (xr.Dataset, xr.DataArray, xr.DataTree):
            monkeypatch.setattr(kind, "to_netcdf", our_to_netcdf)
        # The tests' arrays are tiny, and would otherwise all be written by the engine.
        monkeypatch.setattr(skeleton, "_SMALL_BYTES", 0)


class TestReading(Reading, test_backends.TestNetCDF4Data):
    pass


class TestReadingFromMemory(Reading, test_backends.InMemoryNetCDFWithGroups, test_backends.FileObjectNetCDF):
    engine = "h5netcdf"


class TestReadingTrees(Reading, test_backends_datatree.TestNetCDF4DatatreeIO):
    pass


class TestReadingTreesOfH5netcdf(Reading, test_backends_datatree.TestH5NetCDFDatatreeIO):
    pass


class TestWriting(Writing, test_backends.TestNetCDF4Data):
    pass


class TestWritingDask(Writing, test_backends.TestNetCDF4ViaDaskData):
    pass


class TestWritingAsH5netcdf(Writing, test_backends.TestH5NetCDFData):
    pass


class TestWritingToMemory(Writing, test_backends.InMemoryNetCDFWithGroups, test_backends.FileObjectNetCDF):
    engine = "h5netcdf"


class TestWritingDataArrays(Writing, test_backends.TestDataArrayToNetCDF):
    pass


class TestWritingAttributes(Writing, test_backends.TestValidateAttrs):
    pass


class TestWritingTrees(Writing, test_backends_datatree.TestGenericNetCDFIO):
    excluded = NOT_FOR_WRITING_TREES


class TestWritingTreesAsH5netcdf(Writing, test_backends_datatree.TestH5NetCDFDatatreeIO):
    excluded = NOT_FOR_WRITING_TREES
