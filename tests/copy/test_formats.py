"""To and from stores and Zarr, with xarray's own engines and zarr as the judges."""

import os
import warnings
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import dask_h5dist as h5d
from tests.remote.servers import Server
from tests.support import assert_same, flip_byte, stored_chunks

pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.filterwarnings("ignore:Consolidated")]
VALUES = np.random.default_rng(0).integers(0, 999, (12, 60, 100)).astype("i2")
PATHS = {"hdf5": "tree.nc", "store": "tree", "zarr": "tree.zarr"}
ENGINES = {"hdf5": "h5netcdf", "store": "h5dist", "zarr": "zarr"}


def climate():
    tas = xr.Variable(("time", "y", "x"), np.where(VALUES > 9, VALUES / 4, np.nan), {"units": "K"})
    tas.encoding = {"dtype": "int16", "scale_factor": 0.25, "_FillValue": -1}
    labels = {"time": xr.date_range("2000", periods=12, freq="MS"), "height": 2.0}
    root = xr.Dataset({"tas": tas}, labels, {"title": "é"})
    sites = xr.Dataset({"depth": ("site", [1.5, np.nan]), "wet": ("time", np.arange(12) > 3)})
    sites = sites.assign_coords(site=np.array(["north", "süd"], object))
    return xr.DataTree.from_dict({"/": root, "/sea/sites": sites})


@pytest.mark.parametrize(("before", "after"), [(a, b) for a in PATHS for b in PATHS][1:])
def test_every_pair_of_formats(before, after):
    tree = climate()
    if before == "store":
        h5d.store(tree, "tree", encoding="keep")
    else:
        tree.to_zarr("tree.zarr") if before == "zarr" else tree.to_netcdf("tree.nc", engine="h5netcdf")
    target = f"new/{PATHS[after]}"
    with warnings.catch_warnings(action="error"):
        out = h5d.copy(PATHS[before], target, plain=(before, after) == ("store", "hdf5"))
    assert out.samefile(target) and os.listdir("new") == [PATHS[after]]
    with xr.open_datatree(out, engine=ENGINES[after]) as found:
        xr.testing.assert_identical(found.load(), tree)
        assert found["tas"].encoding["dtype"] == "int16"
    with pytest.raises(h5d.ExistsError, match="overwrite=True"):
        h5d.copy(PATHS[before], target)


def test_a_store_becomes_a_merged_file_with_its_chunks_and_flags():
    s = h5d.store(VALUES, "run", partition_size=6, chunks=3, flags=["OK", "bad"] * 6)
    out = h5d.copy("run", "run.h5")
    assert stored_chunks(out) == [chunk for part in s.partitions for chunk in stored_chunks(part.path)]
    for source in ("run", "run.h5"):
        out = h5d.copy(source, "other.h5", compression="gzip", level=6, chunks=(5, 7, 100), overwrite=True)
        with h5py.File(out) as file:
            assert (file["data"].chunks, file["data"].compression_opts) == ((5, 7, 100), 6)
            assert file["flags"][:2].tolist() == [b"OK", b"bad"]
        assert_same(h5d.read(out), VALUES)
    assert h5d.Store(h5d.copy("run", "second", compression="lz4")).flags()[1] == "bad"
    with pytest.warns(UserWarning, match="marks bad are left out"):
        h5d.copy("run", "run.zarr")
    with (
        pytest.warns(UserWarning, match="no flags"),
        h5py.File(h5d.copy("second", "a.nc", plain=True)) as file,
    ):
        assert_same(file["data"][...], VALUES)
        assert "flags" not in file and file["data"].id.get_create_plist().get_filter_by_id(32004)
    with pytest.raises(h5d.ArgumentError, match="part of the store"):
        h5d.copy("run", s.partitions[0].path, overwrite=True)
    with pytest.raises(h5d.ArgumentError, match="two passes"):
        h5d.copy("run", "lazy.h5", chunks=1, compute=False)


def test_a_copy_in_two_passes_never_replaces_a_file_of_an_older_version():
    s = h5d.store(VALUES, "run")
    s.tag("first")
    h5d.store(VALUES + 1, "run", mode="w")
    hidden = [name for name in os.listdir("run") if name.startswith(".")]
    assert hidden
    for name in hidden:
        with pytest.raises(h5d.ArgumentError, match="a partition"):
            h5d.copy("run", f"run/{name}", chunks=1, overwrite=True, format="hdf5")
    assert_same(h5d.read("run", version="first"), VALUES)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_that_xarray_did_not_write(zarr_format):
    root = zarr.create_group("in.zarr", zarr_format=zarr_format, attributes={"axes": [{"name": "z"}], "n": 3})
    root.create_array("a/cube", data=VALUES, chunks=(5, 60, 50), attributes={"unit": "ADU"})
    root.create_array("a/square", shape=(3, 3), dtype="f4", fill_value=7)
    with pytest.warns(UserWarning, match="JSON text: /@axes"):
        out = h5d.copy("in.zarr", "out.h5", compression="bitshuffle")
    with h5py.File(out) as file:
        assert_same(file["a/cube"][...], VALUES)
        assert_same(file["a/square"][...], np.full((3, 3), 7, "f4"))
        assert (
            file["a/cube"].chunks == (5, 60, 50)
            and file["a/cube"].id.get_create_plist().get_filter(0)[0] == 32008
        )
    s = h5d.Store(h5d.copy("in.zarr", "run"))
    assert s.attrs == {"axes": [{"name": "z"}], "n": 3}
    assert_same(h5d.read("run", "a/cube"), VALUES)
    assert_same(h5d.read(h5d.copy("in.zarr/a/cube", "lone")), VALUES)


@pytest.mark.parametrize(
    ("compression", "codec"),
    [("gzip", "gzip"), ("zstd", "zstd"), ("lz4", "blosc"), ("bitshuffle", "blosc"), (None, None)],
)
def test_codecs_and_chunks_of_zarr(compression, codec):
    h5d.to_hdf5(VALUES, "in.h5", "entry/frames", chunks=2)
    out = h5d.copy("in.h5", "out.zarr", compression=compression, chunks=(5, 30, 999))
    array = zarr.open_array(out, path="entry/frames")
    assert_same(array[...], VALUES)
    assert array.chunks == (5, 30, 100)
    assert [each.to_dict()["name"] for each in array.compressors] == [codec] * bool(codec)


@pytest.mark.parametrize("target", ["out", "out.zarr"])
def test_axes_keep_their_order(target):
    arrays = {
        "large": VALUES,
        "turned": VALUES.T,
        "small": VALUES[0, :, :12],
        "swapped": VALUES.astype(">f4"),
    }
    with h5py.File("in.h5", "w") as file:
        file.update(arrays)
    h5d.copy("in.h5", target)
    for name, values in arrays.items():
        found = h5d.read(target, name) if target == "out" else zarr.open_array(target, path=name)[...]
        np.testing.assert_array_equal(found, values)


def test_marked_integers_never_pass_through_floats():
    values = np.array([2**62 + 1, -1, 3] * 5000)
    h5d.to_hdf5(values, "0.h5", attrs={"_FillValue": -1})
    for source, target in pairwise(["0.h5", "1", "2.zarr", "3", "4.zarr", "5.h5"]):
        h5d.copy(source, target)
    with h5py.File("5.h5") as file:
        assert_same(file["data"][...], values)
        assert file["data"].attrs["_FillValue"] == -1


def test_a_merged_file_that_was_added_to():
    h5d.merge(h5d.store(VALUES, "run", flags="bad").path, "run.h5")
    h5d.to_hdf5(np.arange(3), "run.h5", "added")
    assert h5d.read(h5d.copy("run.h5", "out.h5"), "added").tolist() == [0, 1, 2]
    with pytest.warns(UserWarning, match="added"):
        assert h5d.Store(h5d.copy("run.h5", "out")).flags()[0] == "bad"
    with pytest.warns(UserWarning, match="marks bad"):
        assert zarr.open_array(h5d.copy("run.h5", "out.zarr"), path="added")[...].tolist() == [0, 1, 2]


def test_categories_and_bytes():
    kinds = pd.Categorical(["a", None, "b"])
    h5d.store(xr.Dataset({"kind": ("t", kinds), "code": ("t", np.array([b"ab", b"c", b""]))}), "run")
    with warnings.catch_warnings(action="ignore"):  # Zarr has no specification for bytes yet.
        found = xr.open_zarr(h5d.copy("run", "out.zarr")), xr.load_dataset(h5d.copy("out.zarr", "out.nc"))
        for each in found:
            assert each["kind"].isnull().values.tolist() == [False, True, False]
            assert (each["kind"].values[2], each["code"].values.tolist()) == ("b", [b"ab", b"c", b""])


def test_what_zarr_cannot_hold():
    with h5py.File("in.h5", "w") as file:
        file.attrs.update(phase=1j, name=np.bytes_("run"), gains=np.array([1.5, 2]))
        file["words"] = ["a", "ü"]
    with pytest.warns(UserWarning, match="left out: /@phase"):
        root = zarr.open_group(h5d.copy("in.h5", "out.zarr"))
    assert (dict(root.attrs), root["words"][...].tolist()) == ({"name": "run", "gains": [1.5, 2]}, ["a", "ü"])
    with pytest.raises(h5d.UnsupportedError, match="'/data' holds records"):
        h5d.copy(h5d.to_hdf5(np.zeros(3, "i4,f4"), "records.h5"), "records.zarr")


def test_what_only_a_file_can_hold_is_named():
    with h5py.File("in.h5", "w") as file:
        file["x"], file["kind"], file["lost"] = np.arange(3), np.dtype("i4"), h5py.SoftLink("nowhere")
        file["x"].attrs.update(to=file.ref, unit="m")
    with pytest.warns(UserWarning) as caught:
        h5d.copy("in.h5", "out.zarr")
    assert str(caught[-1].message).endswith("left out: /x@to, /kind, /lost.")


@pytest.mark.parametrize("target", ["out.zarr", "out"])
def test_a_lazy_or_failed_copy_leaves_the_old_one(target):
    def stored():
        return zarr.open_array(target, path="data")[...] if target == "out.zarr" else h5d.read(target)

    h5d.copy(h5d.to_hdf5(VALUES[:1], "first.h5"), target)
    flip_byte(h5d.to_hdf5(VALUES, "broken.h5", chunks=1), chunk=7)
    with pytest.raises(h5d.DamagedError):
        h5d.copy("broken.h5", target, overwrite=True)
    lazy = h5d.copy(h5d.to_hdf5(VALUES, "second.h5"), target, overwrite=True, compute=False)
    assert_same(stored(), VALUES[:1])
    assert lazy.compute().samefile(target)
    assert_same(stored(), VALUES)
    assert sorted(os.listdir()) == ["broken.h5", "first.h5", target, "second.h5"]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_zarr_that_cannot_get_its_name_leaves_the_old_one(error, monkeypatch):
    def rename(source, target):
        if source.name == "new":
            raise error
        os.replace(source, target)

    h5d.copy(h5d.to_hdf5(VALUES[:1], "first.h5"), "out.zarr")
    second = h5d.to_hdf5(VALUES, "second.h5")
    monkeypatch.setattr("dask_h5dist._io.disk.rename", rename)
    with pytest.raises(error):
        h5d.copy(second, "out.zarr", overwrite=True)
    assert_same(zarr.open_array("out.zarr", path="data")[...], VALUES[:1])
    assert sorted(os.listdir()) == ["first.h5", "out.zarr", "second.h5"]


def test_zarr_on_a_cluster(client):
    h5d.copy(h5d.to_hdf5(VALUES, "in.h5"), "mid.zarr")
    assert_same(h5d.read(h5d.copy("mid.zarr", "out")), VALUES)


def test_a_folder_that_is_not_zarr_is_never_replaced():
    os.mkdir("out.zarr")
    with pytest.raises(h5d.ExistsError, match="never replaced"):
        h5d.copy(h5d.to_hdf5(VALUES, "in.h5"), "out.zarr", overwrite=True)
    with pytest.raises(h5d.NotFoundError, match="No Zarr"):
        h5d.copy("out.zarr", "out.h5")


def test_zarr_in_a_file_system_of_fsspec(tmp_path):
    url = f"memory://{tmp_path.name}/in.zarr"
    xr.Dataset({"data": (("t", "y", "x"), VALUES)}).to_zarr(url)
    assert_same(h5d.read(h5d.copy(url, "out")), VALUES)
    with pytest.raises(h5d.ArgumentError, match="cannot appear whole"):
        h5d.copy("out", url, overwrite=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_that_has_changed_since_it_was_consolidated(zarr_format):
    xr.Dataset({"old": ("t", [1, 2])}).to_zarr("in.zarr", zarr_format=zarr_format)
    root = zarr.open_group("in.zarr", use_consolidated=False)
    root["old"].append(np.array([3]))
    root.create_group("later").create_array("new", data=np.arange(4))
    with h5py.File(h5d.copy("in.zarr", "out.h5")) as file:
        assert (file["old"][...].tolist(), file["later/new"][...].tolist()) == ([1, 2, 3], [0, 1, 2, 3])


def test_zarr_on_a_server_that_lists_nothing(monkeypatch):
    class Unlisted(zarr.storage.LocalStore):
        async def list_dir(self, prefix):
            for name in ():
                yield name

    # As fsspec's store behaves when the server has no page for a folder.
    monkeypatch.setattr(zarr.storage.FsspecStore, "from_url", lambda *_, **__: Unlisted("in.zarr"))
    xr.Dataset({"v": ("t", [1, 2])}).to_zarr("in.zarr", consolidated=False)
    with Server(Path.cwd()) as server:
        with pytest.raises(h5d.FormatError, match="no consolidated metadata"):
            h5d.copy(f"{server.url}/in.zarr", "out.h5")
        zarr.consolidate_metadata("in.zarr")
        assert h5d.read(h5d.copy(f"{server.url}/in.zarr", "out.h5"), "v").tolist() == [1, 2]


def test_a_part_never_replaces_the_whole():
    h5d.copy(h5d.to_hdf5(VALUES, "in.h5", "entry/frames"), "all.zarr")
    s = h5d.store(VALUES, "run", partition_size=6)
    inner = h5d.to_hdf5(VALUES, "all.zarr/raw.h5")
    for part, whole in [("all.zarr/entry", "all.zarr"), (inner, "all.zarr"), (s.partitions[0].path, "run")]:
        with pytest.raises(h5d.ArgumentError, match="would be deleted"):
            h5d.copy(part, whole, overwrite=True)
    assert_same(h5d.read("run"), VALUES)
    assert_same(h5d.read(inner), VALUES)
    os.remove(inner)
    h5d.copy("all.zarr", "all.zarr", chunks=1, overwrite=True)
    assert_same(zarr.open_array("all.zarr", path="entry/frames")[...], VALUES)


def test_zarr_without_its_suffix_gets_no_store_inside():
    h5d.copy(h5d.to_hdf5(VALUES[:1], "old.h5"), "out", format="zarr")
    new = h5d.to_hdf5(VALUES, "new.h5")
    for options in ({}, {"format": "store", "overwrite": True}):
        with pytest.raises(h5d.ExistsError):
            h5d.copy(new, "out", **options)
    h5d.copy(new, "out", overwrite=True)
    assert_same(h5d.read(h5d.copy("out", "back.h5")), VALUES)


@pytest.mark.parametrize("rows", [2, 20_000])
def test_the_letters_of_netcdf_are_strings_in_a_store(rows):
    words = {"code": np.resize([b"a", b"bcde"], rows), "name": np.resize(np.array(["süd", ""], object), rows)}
    dataset = xr.Dataset({name: ("t", values) for name, values in words.items()}, {"site": ["x", "yz"]})
    dataset["packed"] = ("site", np.array([1, 2], "i2"), {"scale_factor": 0.5})
    dataset.to_netcdf("in.nc", encoding={"name": {"dtype": "S1"}, "site": {"dtype": "S1"}})
    found = xr.load_dataset(h5d.copy("in.nc", "out"), engine="h5dist")
    xr.testing.assert_identical(found, xr.load_dataset("in.nc"))
    letters = np.array([[b"a", b"b"]] * 3)
    assert_same(h5d.read(h5d.copy(h5d.to_hdf5(letters, "plain.h5"), "plain")), letters)


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("rows", [4, 40_000])
def test_the_letters_of_netcdf_come_back_from_zarr(rows):
    dataset = xr.Dataset({"code": ("t", np.resize([b"a", b"bcde"], rows))})
    dataset.to_netcdf("in.nc", encoding={"code": {"char_dim_name": "letter"}})
    h5d.copy(h5d.copy("in.nc", "middle.zarr"), "out.nc")
    xr.testing.assert_identical(*(xr.load_dataset(name, decode_cf=False) for name in ("in.nc", "out.nc")))


@pytest.mark.parametrize("format", ["store", "hdf5"])
def test_a_source_that_is_only_named_like_zarr(format):
    odd = h5d.copy(h5d.to_hdf5(VALUES, "in.h5"), "odd.zarr", format=format)
    assert_same(h5d.read(h5d.copy(odd, "out.h5")), VALUES)


def test_types_that_netcdf_lacks():
    group, named = zarr.create_group("a.zarr", zarr_format=2), {"attributes": {"_ARRAY_DIMENSIONS": ["x"]}}
    arrays = {"wet": np.array([True, False]), "day": np.array(["2000", "NaT"], "M8[s]")}
    for name, values in arrays.items():
        group.create_array(name, data=values, **named)
    with pytest.warns(UserWarning, match="no fill value for bool"):
        found = xr.load_dataset(h5d.copy("a.zarr", "a.nc"))
    for name, values in arrays.items():
        np.testing.assert_array_equal(found[name], values)

    zarr.create_array("half.zarr", data=np.array([1.5, 2], "f2"))
    with pytest.raises(h5d.UnsupportedError, match="Copy it to a store"):
        h5d.copy("half.zarr", "half.h5")
    with h5py.File(h5d.copy(h5d.copy("half.zarr", "half"), "half.h5")) as file:
        assert_same(file["data"][:], np.array([1.5, 2], "f2"))
