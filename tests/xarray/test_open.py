"""`open_dataset` and `open_dataarray` on what was not written from xarray, and their options."""

import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import assert_same

FRAMES = np.arange(4 * 3 * 5).reshape(4, 3, 5)
TRAINS = np.array([9, 2**63 + 1, 7, 8], "u8")
RECORD = np.dtype([("train", "u8"), ("position", "f4", (2, 3)), ("motor", [("on", "?")])])


@pytest.fixture
def plain(tmp_path):
    with h5py.File(tmp_path / "plain.h5", "w") as file:
        file.create_dataset("frames", data=FRAMES, compression="gzip").attrs["units"] = np.bytes_("ADU")
        file["train"], file["gain"], file["version"] = TRAINS, np.arange(7.0), 2
        file["names"] = ["a", "b", "c", "ü"]
        file["index/first"], file["index/count"] = np.arange(4) + 100, np.ones(4)
        file["dangling"] = h5py.SoftLink("/nowhere")
    return tmp_path / "plain.h5"


def test_an_unlabelled_file(plain):
    ds = h5d.open_dataset(plain)
    assert {name: v.dims for name, v in ds.items()} == {
        "frames": ("sample", "dim_0", "dim_1"),
        "gain": ("gain_dim_0",),
        "names": ("sample",),
        "train": ("sample",),
        "version": (),
    }
    assert (ds.names.values.tolist(), ds.frames.units, int(ds.version)) == (["a", "b", "c", "ü"], "ADU", 2)
    assert list(h5d.open_dataset(plain, "index")) == ["count", "first"]


@pytest.mark.parametrize("ids", ["train", TRAINS, TRAINS.tolist()], ids=["name", "array", "list"])
def test_given_names(ids, plain):
    found = h5d.open_dataarray(plain, "frames", dim="trainId", ids=ids, extra_dims=["y", "x"])
    expected = xr.DataArray(FRAMES, {"trainId": TRAINS}, ("trainId", "y", "x"), "frames", {"units": "ADU"})
    assert found.chunks and found.trainId.dtype == "u8"
    xr.testing.assert_identical(found, expected)


def test_ids_from_another_dataset(plain):
    assert h5d.open_dataarray(plain, "frames", ids="index/first")["sample"].values.tolist() == [
        100,
        101,
        102,
        103,
    ]
    assert h5d.open_dataarray(plain, "index/count", ids="first")["sample"].values.tolist() == [
        100,
        101,
        102,
        103,
    ]
    for options in ({"ids": "train"}, {}):
        assert int(h5d.open_dataset(plain, dim="train", **options).frames.sel(train=7)[0, 0]) == 30


def test_rows_and_roi(plain):
    found = h5d.open_dataarray(plain, "frames", ids="train", rows=[3, 0], roi=np.s_[1, ::-2])
    assert found.dims == ("sample", "dim_0") and found["sample"].values.tolist() == [8, 9]
    assert_same(found, FRAMES[[3, 0], 1, ::-2])


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        (
            {"roi": np.s_[1:, [2, 0]], "rows": slice(1, None, 2)},
            {"y": slice(1, None), "x": [2, 0], "trainId": [1, 3, 5]},
        ),
        ({"roi": {"x": -1}}, {"x": -1}),
        ({"rows": 5}, {"trainId": 5}),
    ],
)
def test_a_selection_applies_to_every_variable(options, keys, run, tmp_path):
    h5d.store(run, tmp_path / "a")
    xr.testing.assert_identical(h5d.open_dataset(tmp_path / "a", **options), run.isel(keys))


def test_renaming_and_blocks(run, tmp_path):
    h5d.store(run, tmp_path / "a")
    found = h5d.open_dataset(tmp_path / "a", dim="t", extra_dims={"x": "y", "y": "x"}, chunks={"t": 3})
    assert found.image.chunks[0] == (3, 3)
    xr.testing.assert_identical(found, run.rename(trainId="t", x="was").rename(y="x").rename(was="y"))
    assert "image" not in h5d.open_dataset(tmp_path / "a", drop_variables="image")


def test_a_plain_store_with_flags_and_unwritten_rows(tmp_path):
    path = tmp_path / "a"
    store = h5d.create(path, (4, 2), "i4", partition_size=2, ids=TRAINS, attrs={"k": [1, 2]})
    store.write(1, np.ones((2, 2), "i4"), flags=["OK", "hot"])
    found = h5d.open_dataarray(path, flags=True)
    assert (found.dims, found.attrs, found.name) == (("sample", "dim_0"), {"k": [1, 2]}, "data")
    assert found["flags"].values.tolist() == ["initialized", "initialized", "OK", "hot"]
    with pytest.raises(h5d.UnwrittenError):
        found.compute()
    assert h5d.open_dataarray(path, unwritten="allow", fillvalue=-1, roi=0).values.tolist() == [-1, -1, 1, 1]
    kept = h5d.open_dataarray(path, unwritten="drop", flags=True)
    assert (kept["sample"].values.tolist(), kept["flags"].values.tolist()) == ([7, 8], ["OK", "hot"])
    assert_same(kept, np.ones((2, 2), "i4"))


def test_a_merged_file_of_skerch(tmp_path):
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file.create_dataset("data", data=FRAMES, chunks=(2, 3, 5), compression="lzf")
        file.create_dataset("flags", data=["OK"] * 4, chunks=(2,), dtype=h5py.string_dtype())
    found = h5d.open_dataarray(tmp_path / "s.h5", flags=True, ids=TRAINS)
    assert found.chunks[0] == (2, 2) and found["flags"].values.tolist() == ["OK"] * 4
    assert_same(found, FRAMES)


def test_records_become_variables(tmp_path):
    records = np.zeros(4, RECORD)
    records["train"], records["position"] = TRAINS, np.arange(24).reshape(4, 2, 3)
    records["motor"]["on"][2] = True
    h5d.store(records, tmp_path / "a", partition_size=3)
    options = {"ids": "train", "dim": "train"}
    for ds in (
        h5d.open_dataset(tmp_path / "a", **options),
        xr.open_dataset(tmp_path / "a", engine="h5dist", fields=True, **options),
    ):
        assert list(ds) == ["position", "motor/on"] and bool(ds["motor/on"].sel(train=7))
        assert_same(ds.position[[3, 1], 1, [2, 0]], records["position"][[3, 1], 1][:, [2, 0]])
    assert_same(h5d.open_dataset(tmp_path / "a", fields=False)["data"], records)


def test_several_inputs_are_joined(run, tmp_path):
    h5d.store(run.isel(trainId=slice(4)), tmp_path / "a")
    h5d.store(run.isel(trainId=slice(4, None)), tmp_path / "b")
    found = h5d.open_dataset([tmp_path / "a", tmp_path / "b"], flags=True)
    xr.testing.assert_identical(found.drop_vars("flags"), run)
    h5d.store(run.assign(dark=run.dark + 1), tmp_path / "c")
    with pytest.raises(h5d.ArgumentError, match="'dark' with other values"):
        h5d.open_dataset([tmp_path / "a", tmp_path / "c"])


def test_netcdf_files_are_decoded_and_never_joined_across_units(tmp_path):
    for year in (2000, 2001):
        time = ("t", [0, 1], {"units": f"days since {year}-01-01"})
        source = xr.Dataset({"v": ("t", [2, -1], {"scale_factor": 0.5, "_FillValue": -1})}, {"t": time})
        source.to_netcdf(tmp_path / f"{year}.nc", engine="h5netcdf")
    xr.testing.assert_identical(h5d.open_dataarray(tmp_path / "2001.nc"), xr.decode_cf(source).v)
    xr.testing.assert_identical(h5d.open_dataset(tmp_path / "2001.nc", decode_cf=False), source)
    with pytest.raises(h5d.ArgumentError, match="'t' with units="):
        h5d.open_dataset(tmp_path / "*.nc")


def test_signed_and_unsigned_bytes_are_never_joined(tmp_path):
    for name, attrs in (("a", {"_Unsigned": "true"}), ("b", {})):
        source = xr.Dataset({"v": ("t", np.array([-1, 2], "i1"), attrs)})
        source.to_netcdf(tmp_path / f"{name}.nc", engine="h5netcdf")
    assert h5d.open_dataarray(tmp_path / "a.nc").values.tolist() == [255, 2]
    with pytest.raises(h5d.ArgumentError, match="'v' with _Unsigned="):
        h5d.open_dataset(tmp_path / "*.nc")


def test_scales_and_labels_of_plain_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["entry/frames"], file["axes/y"], file["axes/edges"] = FRAMES, [5, 6, 7], np.arange(6)
        axes = file["entry/frames"].dims
        axes[0].label = "shot"
        axes[1].attach_scale(file["axes/y"])
        axes[2].attach_scale(file["axes/edges"])
    found = h5d.open_dataarray(tmp_path / "a.h5", "entry/frames")
    assert found.dims == ("shot", "y", "dim_1")
    assert_same(found.sel(y=6), FRAMES[:, 1])


def test_sel_reads_only_the_partitions_concerned(run, tmp_path):
    store = h5d.store(run, tmp_path / "a")
    store.partitions[1].path.unlink()
    for ds in (h5d.open_dataset(store.path), xr.open_dataset(store.path, engine="h5dist")):
        xr.testing.assert_identical(ds.sel(trainId=2**63 + 1), run.isel(trainId=5))
        xr.testing.assert_identical(h5d.select_ids(ds, [2**63 + 1, 10]), run.isel(trainId=[5, 0]))
        with pytest.raises(h5d.DamagedError, match="rows 2:4"):
            ds.sel(trainId=12).compute()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (None, {}, "choose one by its name"),
        ("nothing", {}, "no dataset or group 'nothing'"),
        ("frames", {"ids": "gain"}, "ids has 7 items"),
        ("frames", {"ids": "nothing"}, "names no dataset"),
        ("frames", {"ids": "frames"}, "one ID per row"),
        ("frames", {"extra_dims": ["y"]}, "a name for each"),
        ("frames", {"extra_dims": ["y", "y"]}, "a different string"),
        ("frames", {"dim": "frames"}, "has a variable 'frames'"),
        ("frames", {"roi": (0, 0, 0)}, "too many entries"),
        ("frames", {"roi": {"q": 0}}, "roi names"),
        ("frames", {"flags": True}, "no flag for each row"),
        ("frames", {"chunks": {"q": 1}}, "chunks names"),
        ("frames", {"unwritten": "skip"}, "expected one of"),
        ("version", {"ids": [1]}, "no rows"),
    ],
)
def test_bad_options(name, options, message, plain):
    with pytest.raises(h5d.H5DistError, match=message):
        h5d.open_dataarray(plain, name, **options)


def test_slices_decode_only_their_chunks(tmp_path, decodes):
    source = xr.DataArray(FRAMES, {"t": TRAINS}, ("t", "y", "x")).transpose("y", "t", "x")
    found = h5d.open_dataarray(h5d.store(source, tmp_path / "a", dim="t", chunks=1).path)
    decodes.clear()
    assert_same(found.sel(t=7)[1:], FRAMES[2, 1:])
    assert_same(h5d.select_ids(found, [8], dim="t")[0], FRAMES[3:, 0])
    assert len(decodes) == 2


def test_opened_arrays_compute_together_with_derived_ones(run, tmp_path):
    ds = h5d.open_dataset(h5d.store(run, tmp_path / "a").path)
    found = ds.assign(light=ds.image - ds.dark).compute()
    xr.testing.assert_identical(found, run.assign(light=run.image - run.dark))


def test_times_that_cannot_be_decoded_stay_numbers(tmp_path):
    time = ("t", [0, 1], {"units": "moons since the flood"})
    source = xr.Dataset({"v": ("t", [2, 4], {"scale_factor": 0.5})}, {"t": time})
    source.to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    with pytest.warns(UserWarning, match="left as numbers"):
        found = h5d.open_dataset(tmp_path / "a.nc")
    xr.testing.assert_identical(found, xr.decode_cf(source, decode_times=False))
    with pytest.raises(h5d.ArgumentError, match="decode_cf=False"):
        h5d.open_dataset(tmp_path / "a.nc", decode_cf=True)


def test_roi_keeps_the_names_that_xarray_gave(tmp_path):
    source = xr.DataArray(FRAMES)
    xr.testing.assert_identical(
        h5d.open_dataarray(h5d.store(source, tmp_path / "a").path, roi=1), source[:, 1]
    )


def test_ids_stay_exact_in_any_form(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["v"], file["train"] = np.arange(3), np.array([2**63, 2**63 + 1, 5], ">u8")
        file["train"].attrs["_FillValue"] = np.uint64(0)
        file["v"].dims[0].attach_scale(file["train"])
    for decode_cf in (None, False):
        found = h5d.open_dataarray(tmp_path / "a.nc", decode_cf=decode_cf)
        assert found.train.dtype == "u8" and int(found.sel(train=2**63 + 1)) == 1


def test_days_become_seconds(tmp_path):
    days = np.arange(3).astype("M8[D]")
    path = h5d.store(days, tmp_path / "a", ids=days).path
    for found in (h5d.open_dataarray(path), xr.open_dataarray(path, engine="h5dist")):
        assert found.dtype == "M8[s]"
        assert_same(found.sel(sample="1970-01-02"), days[1].astype("M8[s]"))
