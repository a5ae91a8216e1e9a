"""Masters and merged files that other tools have edited or copied."""

import shutil
import subprocess

import h5netcdf
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import assert_same, flip_byte

VALUES = np.arange(18, dtype="i2").reshape(6, 3)


def dataset():
    return xr.Dataset(
        {
            "a": (("t", "x"), VALUES, {"units": "m", "sizes": [1, 2]}),
            "when": ("t", np.arange(6).astype("M8[s]")),
            "label": ("t", np.array(list("abcdef"), object)),
        },
        {"t": np.arange(6) * 10, "lat": ("x", [1.0, 2, 3])},
        {"title": "run"},
    )


@pytest.fixture
def store(tmp_path):
    return h5d.store(dataset(), tmp_path / "s", partition_size=2)


@pytest.fixture
def merged(store, tmp_path):
    return h5d.merge(store.path, tmp_path / "m.nc")


def add_variable(file):
    file.createVariable("new", "f8", ("t",))[:] = 1.5


def add_group(file):
    file.createGroup("g").createVariable("inner", "i4", ("x",))[:] = 7


def edit_string(file):
    file["label"][2] = "edited"
    file.history = "relabelled"


def edit_values(file):
    file["a"][1] = -1
    file["lat"][0] = 9
    file.history = "corrected"


NETCDF_EDITS = {
    "variable": add_variable,
    "group": add_group,
    "packing": lambda file: file["a"].setncattr("scale_factor", 0.5),
    "missing value": lambda file: file["a"].setncattr("missing_value", np.int16(3)),
    "new time units": lambda file: file["a"].setncattr("units", "days since 2000-01-01"),
    "coordinates": lambda file: file["a"].setncattr("coordinates", "label"),
    "time units": lambda file: file["when"].setncattr("units", "days since 2000-01-01"),
    "renamed": lambda file: file.renameVariable("a", "b"),
}


def assert_opens_like_h5netcdf(path):
    expected = xr.load_dataset(path, engine="h5netcdf")
    xr.testing.assert_identical(xr.load_dataset(path, engine="h5dist"), expected)
    xr.testing.assert_equal(h5d.open_dataset(path).compute(), expected)


@pytest.mark.parametrize("edit", NETCDF_EDITS.values(), ids=NETCDF_EDITS)
def test_an_edit_by_netcdf_shows(merged, edit):
    with netCDF4.Dataset(merged, "a") as file:
        edit(file)
    assert_opens_like_h5netcdf(merged)
    with h5py.File(merged) as file:
        for name in set(file) & {"a", "b", "new", "lat"}:
            assert_same(h5d.read(merged, name), file[name][:])
        assert h5d.read(merged, "label").tolist() == file["label"].asstr()[:].tolist()


HARMLESS_EDITS = {
    "string": edit_string,
    "values": edit_values,
    "global text": lambda file: file.setncattr("title", "other"),
    "changed text": lambda file: file["a"].setncattr("units", "km"),
    "changed list": lambda file: file["a"].setncattr("sizes", "none"),
    "added text": lambda file: file["a"].setncatts({"comment": "checked", "by": "Zoë", "empty": ""}),
}


@pytest.mark.parametrize("edit", HARMLESS_EDITS.values(), ids=HARMLESS_EDITS)
def test_an_edit_that_changes_no_decoding_shows_without_flags(merged, tmp_path, edit):
    with netCDF4.Dataset(merged, "a") as file:
        edit(file)
    expected = xr.load_dataset(merged, engine="h5netcdf").drop_vars("flags")
    xr.testing.assert_identical(xr.load_dataset(merged, engine="h5dist"), expected)
    xr.testing.assert_identical(h5d.open_dataset(merged).compute(), expected)
    assert h5d.Store(merged).attrs == expected.attrs
    for name in ("a", "lat", "label"):
        assert h5d.read(merged, name).tolist() == expected[name].values.tolist()


def test_comments_keep_the_stored_object(tmp_path):
    times = xr.date_range("2020", periods=2, tz="Europe/Berlin")
    attrs = {"config": {"gain": 1}, "scale_factor": 0.5}
    source = xr.DataArray(VALUES[:3, :2], {"t": times}, ("x", "t"), "v", attrs).to_dataset()
    store = h5d.store(source, tmp_path / "s", dim="t")
    path, other = (h5d.merge(store.path, tmp_path / name) for name in ("m.nc", "n.nc"))
    with netCDF4.Dataset(path, "a") as file:
        file.comment = source.attrs["comment"] = "by netCDF"
    with h5py.File(path, "a") as file:
        file["v"].attrs["comment"] = source.v.attrs["comment"] = "by h5py"
    for given in (path, h5d.merge(path, tmp_path / "again.nc", compression="lzf")):
        xr.testing.assert_identical(h5d.open_dataset(given).compute(), source)
    assert set(h5d.open_dataset([path, other], flags=True).variables) == {"v", "t", "flags"}
    with netCDF4.Dataset(path, "a") as file:
        file["v"].scale_factor = 2.0
    assert h5d.open_dataarray(path).values.tolist() == (2 * VALUES[:3, :2].T).tolist()


def test_our_own_attributes_are_no_edit(tmp_path):
    source = dataset().assign(
        ok=("t", np.ones(6, bool)), span=("t", np.arange(6).astype("m8[s]")), f=("t", np.ones(6))
    )
    source.attrs["raw"] = b"bytes"
    merged = h5d.merge(h5d.store(source, tmp_path / "s").path, tmp_path / "m.nc")
    xr.testing.assert_identical(h5d.open_dataset(merged).compute(), source)


def test_additions_are_listed_and_the_file_is_still_merged(merged):
    with netCDF4.Dataset(merged, "a") as file:
        add_variable(file)
        add_group(file)
    assert {"a", "new", "g/inner"} <= {entry.name for entry in h5d.list_datasets(merged)}
    with xr.open_datatree(merged, engine="h5dist") as tree:
        assert tree["g/inner"].values.tolist() == [7, 7, 7]
    assert h5d.Store(merged).verify() == []
    assert h5d.read(merged, "when").dtype == "M8[s]"


def test_netcdf_can_edit_a_file_with_groups_and_object_attributes(tmp_path):
    s = h5d.store(
        {"g": {"a": VALUES, "s": VALUES.astype("U2")}}, tmp_path / "s", attrs={"o": [None, (1, "x")]}
    )
    with netCDF4.Dataset(h5d.merge(s.path, tmp_path / "m.nc"), "a") as file:
        file.history = "edited"
    assert h5d.Store(tmp_path / "m.nc").attrs["o"] == [None, (1, "x")]


@pytest.mark.parametrize("replacement", [VALUES[:2], VALUES * 0.5, VALUES + 1])
def test_a_replaced_dataset_makes_an_ordinary_file(tmp_path, replacement):
    s = h5d.store(VALUES, tmp_path / "s", partition_size=2)
    handle = h5d.Store(path := h5d.merge(s.path))
    with h5py.File(path, "a") as file:
        del file["data"]
        file["data"] = replacement
    for given in (path, s.path, tmp_path / "*"):
        assert_same(h5d.read(given), replacement)
    with pytest.raises(h5d.FormatError, match="another tool changed"):
        handle.shape  # noqa: B018
    with pytest.raises(h5d.ExistsError, match="another tool"):
        h5d.repair(s.path)


@pytest.mark.parametrize("dim", ["t", "x"])
def test_a_renamed_dimension_makes_an_ordinary_file(tmp_path, dim):
    source = xr.Dataset({"a": (("t", "x"), VALUES)})
    path = h5d.merge(h5d.store(source, tmp_path / "s").path, tmp_path / "m.nc")
    with netCDF4.Dataset(path, "a") as file:
        file.renameDimension(dim, "new")
    assert h5d.open_dataarray(path).dims == source.rename({dim: "new"}).a.dims
    with pytest.raises(h5d.FormatError, match="another tool changed"):
        h5d.Store(path)


def test_other_units_for_dates_of_a_climate_calendar(tmp_path):
    dates = xr.date_range("2000-01-01", periods=4, calendar="noleap", use_cftime=True)
    s = h5d.store(xr.Dataset({"a": ("time", np.arange(4))}, {"time": dates}), tmp_path / "s")
    with h5netcdf.File(path := h5d.merge(s.path, tmp_path / "m.nc"), "a") as file:
        file["time"].attrs["units"] = "days since 1980-01-01"
    assert h5d.open_dataset(path).time.values[0].year == 2010


def copy_with_xarray(source, target, **options):
    with xr.open_datatree(source, engine="h5netcdf", phony_dims="sort") as tree:
        tree.isel(t=slice(4)).to_netcdf(target, **options)


def copy_with(program, *arguments):
    def copy(source, target):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
        subprocess.run([program, *arguments, source, target], check=True, capture_output=True)

    return copy


@pytest.mark.filterwarnings("ignore:You are writing invalid netcdf")
@pytest.mark.parametrize(
    "copy",
    [
        lambda source, target: copy_with_xarray(source, target, engine="netcdf4"),
        lambda source, target: copy_with_xarray(source, target, engine="h5netcdf", invalid_netcdf=True),
        copy_with("nccopy"),
        copy_with("ncks", "-d", "t,1,3"),
    ],
    ids=["netcdf4", "h5netcdf", "nccopy", "ncks"],
)
def test_a_copy_is_an_ordinary_file(merged, tmp_path, copy):
    copy(merged, target := tmp_path / "copy.nc")
    assert_opens_like_h5netcdf(target)
    with h5py.File(target) as file:
        assert_same(h5d.read(target, "a"), file["a"][:])
    lone = h5d.merge(h5d.store(dataset()[["a"]], tmp_path / "lone").path, tmp_path / "lone.nc")
    copy(lone, tmp_path / "lone copy.nc")
    assert h5d.open_dataarray(tmp_path / "lone copy.nc").name == "a"


def annotate(path):
    with h5py.File(path, "a") as file:
        file["results/mean"] = [1.0, 2.0]
        file["alias"] = h5py.SoftLink("/a")
        file["a"].attrs["comment"] = "checked"
        file["flags"].attrs["by"] = "hand"
        file["x"].attrs["axis"] = "X"
        file["a"].dims[1].label = "across"


def assert_annotated(path):
    with h5py.File(path) as file:
        assert file["results/mean"][:].tolist() == [1.0, 2.0]
        assert file.get("alias", getlink=True).path == "/a"
        assert (file["a"].attrs["comment"], file["flags"].attrs["by"]) == ("checked", "hand")
        assert (file["x"].attrs["axis"], file["a"].dims[1].label) == ("X", "across")


def test_merging_again_keeps_additions(merged, tmp_path):
    annotate(merged)
    assert_annotated(h5d.merge(merged, tmp_path / "other.nc"))
    assert_annotated(h5d.merge(merged, compression="lzf"))
    with pytest.warns(UserWarning, match="results.* left out"):
        h5d.convert(merged, tmp_path / "again")


def test_additions_to_a_master_outlive_appends_and_merges(store, tmp_path):
    later = h5d.store(dataset(), store.path, mode="append", compute=False)
    annotate(store.master)
    assert len(later.compute()) == 12
    assert_annotated(store.master)
    assert h5d.open_dataset(store.path).a.comment == "checked"
    assert_annotated(h5d.merge(store.path, tmp_path / "m.nc", delete_partitions=True))


def test_a_replaced_store_has_no_additions(store):
    annotate(store.master)
    with h5py.File(h5d.store(VALUES, store.path, mode="w").master) as file:
        assert "results" not in file


def test_additions_that_cannot_move_stop_the_job_first(store, merged):
    with netCDF4.Dataset(merged, "a") as file:
        add_variable(file)
    with h5py.File(store.master, "a") as file:
        file["a"].attrs["see"] = file["lat"].ref
    before = {path: path.read_bytes() for path in (merged, *store.path.iterdir())}
    with pytest.raises(h5d.ArgumentError, match=r"'new' was added .* would be lost"):
        h5d.merge(merged, compression="lzf")
    with pytest.raises(h5d.ArgumentError, match=r"'see' .* holds references"):
        h5d.store(dataset(), store.path, mode="append")
    assert before == {path: path.read_bytes() for path in (merged, *store.path.iterdir())}


def change_value(path):
    with h5py.File(path, "a") as file:
        file["a"][3, 0] = -1


def change_attribute(path):
    with h5py.File(path, "a") as file:
        file["a"].attrs["units"] = "km"


def change_id(path):
    with h5py.File(path, "a") as file:
        file["t"][1] = 11


def change_static(path):
    with h5py.File(path, "a") as file:
        file["lat"][0] = 55


def change_flag(path):
    with h5py.File(path, "a") as file:
        file["flags"][5] = "bad"


def change_string(path):
    with h5py.File(path, "a") as file:
        file["label"][0] = "edited"


def change_flag_beside_damage(path):
    change_flag(path)
    flip_byte(path, "a")


CHANGES = [change_value, change_attribute, change_id, change_static, change_flag]


@pytest.mark.parametrize("change", [*CHANGES, annotate, change_string, change_flag_beside_damage])
def test_an_edited_output_is_replaced_only_on_request(store, merged, change):
    change(merged)
    edited = merged.read_bytes()
    with pytest.raises(h5d.ExistsError, match="overwrite=True"):
        h5d.merge(store.path, merged, delete_partitions=True)
    assert merged.read_bytes() == edited
    assert store.verify() == []
    assert_same(h5d.read(h5d.merge(store.path, merged, overwrite=True), "a"), VALUES)


@pytest.mark.parametrize("change", CHANGES)
def test_an_output_that_differs_is_no_result(store, merged, change):
    change(merged)
    with pytest.raises(h5d.ExistsError, match="differ"):
        h5d.merge(store.path, merged)


@pytest.mark.parametrize("change", [None, change_value, change_id, change_flag])
def test_an_output_edited_before_the_merge_is_resumed(store, merged, change, monkeypatch):
    options = {"delete_partitions": True, "scheduler": "sync"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("dask_h5dist._merge.finish.install", lambda *args: 1 / 0)
        h5d.merge(store.path, merged, **options)
    if change:
        change(merged)
        with pytest.raises(h5d.ExistsError, match="overwrite=True"):
            h5d.merge(store.path, merged, **options)
    assert_same(h5d.read(h5d.merge(store.path, merged, overwrite=bool(change), **options), "a"), VALUES)


def test_an_output_from_before_an_addition_is_no_result(store, merged):
    annotate(store.master)
    with pytest.raises(h5d.ExistsError, match="differs from the store in 'alias'"):
        h5d.merge(store.path, merged)


def test_a_corrupt_output_is_no_result(store, merged):
    flip_byte(merged, "a")
    for arguments in ((store.path, merged), (merged,)):
        with pytest.raises(h5d.DamagedError, match=r"m\.nc"):
            h5d.merge(*arguments)
    h5d.merge(store.path, merged, delete_partitions=True)
    assert_same(h5d.read(merged, "a"), VALUES)
    flip_byte(merged, "a")
    with pytest.raises(h5d.DamagedError, match=r"m\.nc"):
        h5d.merge(store.path, merged, delete_partitions=True)
