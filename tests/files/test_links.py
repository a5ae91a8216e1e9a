"""Datasets behind links count wherever a name is left out or wrong."""

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d

X = np.arange(6).reshape(2, 3)
OPENERS = [h5d.load, h5d.read, h5d.open_dataarray, h5d.open_dataset]
LINKS = {
    "to a dataset": (h5py.ExternalLink("frames.h5", "/entry/data"), "entry/far"),
    "to a group": (h5py.ExternalLink("frames.h5", "/entry"), "entry/far/data"),
    "to a lost file": (h5py.ExternalLink("lost.h5", "/entry/data"), "entry/far"),
    "to a lost name": (h5py.ExternalLink("frames.h5", "/lost"), "entry/far"),
}


def write(path, nodes):
    with h5py.File(path, "w") as file:
        for name, node in nodes.items():
            file[name] = node
    return path


@pytest.fixture(autouse=True)
def frames(tmp_path):
    write(tmp_path / "frames.h5", {"entry/data": X})


@pytest.mark.parametrize("kind", LINKS)
def test_a_link_is_counted_and_offered(tmp_path, kind):
    link, name = LINKS[kind]
    path = write(tmp_path / "master.h5", {"entry/far": link, "beam/wavelength": [1.0]})
    for opener in OPENERS:
        with pytest.raises(h5d.ArgumentError, match=f"'beam/wavelength', '{name}'"):
            opener(path)
        with pytest.raises(h5d.UnknownNameError, match=f"'{name}'"):
            opener(path, "wrong")
    with pytest.raises(h5d.ArgumentError, match=name):
        h5d.convert(path, tmp_path / "store")
    assert [entry.name for entry in h5d.list_datasets(path)] == ["beam/wavelength", name]


@pytest.mark.parametrize("place", ["far", "entry/far"])
@pytest.mark.parametrize("kind", ["to a dataset", "to a group"])
def test_the_only_dataset_may_lie_behind_a_link(tmp_path, kind, place):
    path = write(tmp_path / "master.h5", {place: LINKS[kind][0]})
    assert np.array_equal(h5d.read(path), X)
    assert np.array_equal(h5d.open_dataarray(path), X)


def test_other_names_of_the_only_dataset_do_not_count(tmp_path):
    aliases = {"b/soft": h5py.SoftLink("/a/x"), "b/group": h5py.SoftLink("/a"), "b/up": h5py.SoftLink("/")}
    path = write(tmp_path / "f.h5", {"a/x": X, "b/self": h5py.ExternalLink("f.h5", "/a/x"), **aliases})
    assert np.array_equal(h5d.read(path), X)
    assert np.array_equal(h5d.open_dataarray(path), X)


def test_a_lone_broken_link_names_the_lost_file(tmp_path):
    path = write(tmp_path / "master.h5", {"entry/far": LINKS["to a lost file"][0]})
    for opener in OPENERS:
        with pytest.raises(h5d.DamagedError, match=r"lost\.h5"):
            opener(path)


def test_xarray_does_not_overlook_links_beside_a_variable(tmp_path):
    for kind in ("to a group", "to a lost name"):
        path = write(tmp_path / "master.h5", {"far": LINKS[kind][0], "wavelength": [1.0]})
        with pytest.raises(h5d.ArgumentError, match="'wavelength', 'far"):
            h5d.open_dataarray(path)
        assert h5d.open_dataarray(path, "wavelength").values == [1.0]
    with pytest.warns(UserWarning, match=r"broken links \['far'\]"):
        assert list(h5d.open_dataset(path)) == ["wavelength"]


def test_a_path_through_a_dataset_names_nothing(tmp_path):
    path = write(tmp_path / "f.h5", {"x": X})
    for opener in OPENERS:
        with pytest.raises(h5d.UnknownNameError, match="'x/y'"):
            opener(path, "x/y")


@pytest.mark.filterwarnings("ignore:The broken links")
@pytest.mark.parametrize("place", ["", "entry/"])
def test_a_dangling_soft_link_hides_no_data(tmp_path, place):
    path = write(tmp_path / "f.h5", {f"{place}x": X, f"{place}gone": h5py.SoftLink("/lost")})
    assert np.array_equal(h5d.read(path), X)
    assert np.array_equal(h5d.open_dataarray(path), X)
    assert list(h5d.open_dataset(path)) == ["x"]
    assert [entry.name for entry in h5d.list_datasets(path)] == [f"{place}gone", f"{place}x"]


def test_a_soft_link_into_a_lost_file_may_hide_data(tmp_path):
    nodes = {"x": X, "far": LINKS["to a lost file"][0], "near": h5py.SoftLink("/far")}
    with pytest.raises(h5d.ArgumentError, match="'x', 'far', 'near'"):
        h5d.read(write(tmp_path / "f.h5", nodes))
