"""xarray's own backend tests, imported from the installed package, with our engine or writer put in.

`Reading` has xarray write and "h5dist" open. `Writing` has our `to_netcdf` write and xarray open.
`Storing` has `store` write in place of `to_netcdf` or `to_zarr`, and "h5dist" open.
"""

import contextlib
import socket
from pathlib import Path
from typing import ClassVar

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
_NOT_FOR_STORES = {
    "it asks for a refusal or warning of netCDF's, where a store keeps the data": """
        roundtrip_string_with_fill_value_nchar roundtrip_endian multiindex_not_implemented
        string_object_warning raise_on_forward_slashes_in_names
        encoding_enum__error_multiple_variable_with_changing_enum byte_attrs invalid_dataarray_names_raise
        phony_dims_warning""",
    "it asks for a refusal of Zarr's: regions that share a chunk are safe here, and text can grow": """
        zarr_region_chunk_partial zarr_append_chunk_partial zarr_region_chunk_partial_offset
        zarr_safe_chunk_append_dim zarr_safe_chunk_region append_string_length_mismatch_raises""",
    "bytes have a fixed width, as in Zarr, which skips it too": "append_string_length_mismatch_works[S]",
    "it expects fill values before the job is computed, and a store raises instead": """
        compute_false to_zarr_compute_false_roundtrip to_zarr_append_compute_false_roundtrip""",
    "it needs a file, and a store is a folder": """
        dump_and_open_encodings no_redundant_dimensions roundtrip_via_memoryview to_memoryview_compute_false
        roundtrip_using_filelike_object""",
    "it needs a codec that only netCDF4 or Zarr has": """
        compression_encoding[szip] compression_encoding[blosc_lz] compression_encoding[blosc_lz4]
        compression_encoding[blosc_lz4hc] compression_encoding[blosc_zlib] compression_encoding[blosc_zstd]
        check_encoding_is_consistent_after_append""",
    "it expects no shuffle before Zstandard, which netCDF4 cannot do": "compression_encoding[zstd]",
}
NOT_FOR_STORES = {
    f"test_{name}": reason for reason, names in _NOT_FOR_STORES.items() for name in names.split()
}


class Substituting:
    excluded = NOT_FOR_READING

    @pytest.fixture(autouse=True)
    def _prepare(self, request, monkeypatch):
        if reason := self.excluded.get(request.node.name) or self.excluded.get(request.node.originalname):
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


def our_store(obj, path=None, *, engine=None, consolidated=None, write_empty_chunks=None, **options):
    """xarray's writers apply the variables' encodings unasked. The two dropped options are Zarr's own."""
    options.pop("safe_chunks", None)  # All regions are safe.
    return h5d.store(obj, path, **{**options, "encoding": options.get("encoding") or "keep"})


class Storing(Reading):
    excluded = NOT_FOR_STORES

    def substitute(self, monkeypatch):
        super().substitute(monkeypatch)
        monkeypatch.setattr(xr, "open_zarr", lambda path, **_: xr.open_dataset(path, chunks={}))
        for kind in (xr.Dataset, xr.DataArray, xr.DataTree):
            monkeypatch.setattr(kind, "to_netcdf", our_store)
            monkeypatch.setattr(kind, "to_zarr", our_store)

    def save(self, dataset, path, **options):
        return our_store(dataset, path, **options)


class TestStoring(Storing, test_backends.TestNetCDF4Data):
    pass


class TestStoringTrees(
    Storing, test_backends_datatree.TestNetCDF4DatatreeIO, test_backends_datatree.TestH5NetCDFDatatreeIO
):
    pass


class TestStoringLikeZarr(Storing):
    """Zarr's tests of modes, regions, appends and `compute=False`."""

    version_kwargs: ClassVar = {}
    roundtrip, roundtrip_append = test_backends.ZarrBase.roundtrip, test_backends.ZarrBase.roundtrip_append

    def create_zarr_target(self):
        return test_backends.create_tmp_file(suffix="")


for name, test in vars(test_backends.ZarrBase).items():
    words = (
        "append",
        "region",
        "compute_false",
        "preexisting",
        "persistence",
        "emptydim",
        "uneven",
        "chunked",
    )
    if name.startswith("test_") and any(word in name for word in words) and name != "test_append_write":
        setattr(TestStoringLikeZarr, name, test)


class TestStoringRegions(Storing):
    """The class that these come from is skipped where Zarr is not installed."""

    create, create_zarr_target = (
        test_backends.TestZarrRegionAuto.create,
        TestStoringLikeZarr.create_zarr_target,
    )

    def save(self, path, dataset, **options):
        return our_store(dataset, path, **options)


for name, test in vars(test_backends.TestZarrRegionAuto).items():
    if name.startswith("test_zarr_"):
        setattr(TestStoringRegions, name, test)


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
