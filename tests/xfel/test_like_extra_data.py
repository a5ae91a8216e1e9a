"""EXtra-data is the oracle for regular runs."""

import json
import shutil

import extra_data
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from extra_data.tests import make_examples
from extra_data.tests.mockdata import write_file
from extra_data.tests.mockdata.xgm import XGM as MockXGM
from extra_data.voview import VirtualOverviewFileWriter

import dask_h5dist as h5d
from dask_h5dist import xfel
from tests.support import assert_same
from tests.xfel.runs import XGM, SmallModule, fill

pytestmark = pytest.mark.filterwarnings("ignore:.* is a legacy name:DeprecationWarning")

MODULE, LEGACY = "DET/CORR/0CH0:output", "DET/DET/0CH0:xtdf"
KEYS = [
    (XGM, "beamPosition.ixPos"),
    (XGM, "beamPosition.ixPos.timestamp"),
    (XGM, "state"),
    (f"{XGM}:output", "data.intensityTD"),
    (MODULE, "image.mask"),
    (MODULE, "header.pulseCount"),
    (LEGACY, "image.data"),
]


class ShortXGM(MockXGM):
    control_keys = tuple(key for key in MockXGM.control_keys if key[0] in ("beamPosition/ixPos", "state"))
    instrument_keys = (("intensityTD", "f4", (5,)),)


def make_run(folder, version):
    """Two aggregators, whose sequence files break at different trains."""
    for number, (first, trains) in enumerate([(10000, 7), (10007, 9)]):
        devices = [ShortXGM(XGM, nsamples=5)]
        write_file(folder / f"RAW-R0001-DA01-S0000{number}.h5", devices, trains, first, 8, version)
    for number, (first, counts) in enumerate([(10002, [3, 0, 1, 4]), (10006, [0, 2, 2, 5, 0, 1] * 2)]):
        options = {"raw": False, "channel_name": "output", "legacy_name": "DET/DET/0CH0"}
        module = SmallModule("DET/CORR/0CH0", np.array(counts, "u8"), **options)
        write_file(folder / f"CORR-R0001-AGIPD00-S0000{number}.h5", [module], len(counts), first, 8, version)
    fill(folder)
    return folder


def both(folder, **options):
    paths = sorted(map(str, folder.glob("*.h5")))
    theirs = extra_data.DataCollection.from_paths(paths, parallelize=False, is_single_run=True, **options)
    return xfel.open_run(folder, **options), theirs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"), "1.2")


@pytest.fixture(scope="module")
def runs(folder):
    return both(folder)


def assert_alike(ours, theirs):
    for name in ("train_ids", "shape", "entry_shape", "dtype", "ndim", "nbytes", "key"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert_same(ours.ndarray(), theirs.ndarray())
    assert_same(ours.train_id_coordinates(), theirs.train_id_coordinates())
    assert_same(ours.data_counts(labelled=False), theirs.data_counts(labelled=False))


@pytest.mark.filterwarnings("ignore:Train validation")
@pytest.mark.parametrize("version", ["0.5", "1.0", "1.1", "1.2"])
def test_every_version(tmp_path, version):
    ours, theirs = both(make_run(tmp_path, version))
    for name in ("train_ids", "all_sources", "control_sources", "instrument_sources", "legacy_sources"):
        assert getattr(ours, name) == getattr(theirs, name)
    for source in theirs.all_sources:
        assert ours.keys_for_source(source) == theirs.keys_for_source(source)
        assert ours[source].keys(inc_timestamps=False) == theirs[source].keys(inc_timestamps=False)
    for key in KEYS:
        assert_alike(ours[key], theirs[key])
    ours, theirs = both(tmp_path, inc_suspect_trains=False)
    assert ours.train_ids == theirs.train_ids


@pytest.mark.parametrize("key", KEYS)
def test_keys(runs, key):
    ours, theirs = (run[key] for run in runs)
    assert (ours.units, ours.units_name) == (theirs.units, theirs.units_name)
    assert {n: np.ravel(v).tolist() for n, v in ours.attributes().items()} == {
        n: np.ravel(v).tolist() for n, v in theirs.attributes().items()
    }
    pd.testing.assert_series_equal(ours.data_counts(), theirs.data_counts())
    xr.testing.assert_identical(ours.xarray(), theirs.xarray())
    xr.testing.assert_identical(ours.dask_array(labelled=True).compute(), theirs.xarray())
    assert_alike(ours.drop_empty_trains(), theirs.drop_empty_trains())
    by_id = extra_data.by_id
    choices = [np.s_[3:12], np.s_[::3], np.s_[:0], -1, [9, 2, 3], np.arange(18) % 4 > 0]
    for choice in [*choices, by_id[10005:10011], by_id[9000:10004], by_id[[10017, 10003, 5]], by_id[10005]]:
        assert_alike(ours[choice], theirs[choice])
        assert_same(ours[choice].dask_array().compute(scheduler="sync"), theirs[choice].ndarray())


@pytest.mark.parametrize(
    "options", [{"parts": 4}, {"trains_per_part": 7}, {"parts": 99, "trains_per_part": 2}]
)
def test_split_trains(runs, options):
    ours, theirs = runs
    expected = list(theirs[MODULE, "image.mask"].split_trains(**options))
    for found, part in zip(ours[MODULE, "image.mask"].split_trains(**options), expected, strict=True):
        assert_alike(found, part)
    assert [part.train_ids for part in ours.split_trains(**options)] == [part.train_ids for part in expected]


@pytest.mark.parametrize(
    "options",
    [
        {"roi": np.s_[2:5]},
        {"roi": np.s_[..., 1], "name": "edge"},
        {"extra_dims": ["slow", "fast"]},
        {"extra_dims": ["slow", "fast"], "roi": np.s_[1:7:2, 3]},
        {"extra_dims": ["slow", "fast"], "roi": np.s_[[1, 5], :]},
        {"extra_coords": True, "roi": np.s_[2, 1:]},
        {"extra_dims": ["slow", "fast"], "extra_coords": {"fast": list("abcd")}},
    ],
)
def test_xarray_options(runs, options):
    xr.testing.assert_identical(*(run[MODULE, "image.mask"].xarray(**options) for run in runs))


def test_a_labelled_mask_chooses_by_id(runs):
    mask = runs[1][XGM, "beamPosition.ixPos"][4:].xarray() > 60
    assert 0 < mask.sum() < len(mask)
    assert_alike(*(run.select_trains(mask)[MODULE, "image.mask"] for run in runs))


def test_run_values(runs):
    ours, theirs = runs
    for key in ("beamPosition.ixPos", "state.value", "classId"):
        assert ours.get_run_value(XGM, key) == theirs.get_run_value(XGM, key)
    with pytest.raises(h5d.UnknownNameError, match="run_value"):
        ours[XGM, "classId"]


def test_records_become_a_dataset(tmp_path):
    make_examples.make_remi_run(tmp_path)
    fill(tmp_path)
    ours, theirs = (run["SQS_REMI_DLD6/DET/TOP:output", "rec.hits"][:9] for run in both(tmp_path))
    assert isinstance(ours.xarray(), xr.Dataset)
    xr.testing.assert_identical(ours.xarray(), theirs.xarray())
    xr.testing.assert_identical(ours.dask_array(labelled=True).compute(), theirs.xarray())
    assert_same(h5d.read(ours.store(tmp_path / "hits").path), theirs.ndarray())


def test_the_oldest_index(tmp_path):
    make_examples.make_agipd_example_file(tmp_path / "CORR-R0803-AGIPD07-S00000.h5")
    key = ("SPB_DET_AGIPD1M-1/DET/7CH0:xtdf", "image.trainId")
    ours, theirs = (run[key] for run in both(tmp_path))
    assert len(np.unique(ours.ndarray())) > 1
    assert_alike(ours, theirs)


def test_auxiliary_sources(tmp_path):
    devices = [make_examples.TrainsOutsideBufferRange("LATE"), make_examples.AgipdPulseSelection("PULSES")]
    write_file(tmp_path / "RAW-R0001-DA01-S00000.h5", [ShortXGM(XGM), *devices], 32, 10000, 8, "1.3")
    fill(tmp_path)
    ours, theirs = both(tmp_path)
    assert ours.all_sources == theirs.all_sources
    assert ours.auxiliary_sources == theirs.auxiliary.all_sources != set()
    for source in ours.auxiliary_sources:
        assert ours[source].keys() == theirs.auxiliary[source].keys()
        for key in ours[source].keys():  # noqa: SIM118
            assert_alike(ours[source, key], theirs.auxiliary[source, key])


def test_an_overview_is_left_out_or_read_alone(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "run")
    ours, theirs = both(copy)
    writer = VirtualOverviewFileWriter(copy / "overview.h5", theirs)
    writer.write()
    writer.file.close()
    for path in (copy, copy / "*.h5", copy / "overview.h5"):
        run = xfel.open_run(path)
        for key in KEYS[:1] + KEYS[3:]:
            found = run[key]
            assert_alike(found, theirs[key])
            assert found.units == ours[key].units
    with pytest.raises(h5d.ArgumentError, match="open the folder"):
        xfel.open_run(copy / "overview.h5", inc_suspect_trains=False)
    (copy / "CORR-R0001-AGIPD00-S00001.h5").unlink()
    with pytest.raises(h5d.DamagedError, match="AGIPD00-S00001"):
        xfel.open_run(copy / "overview.h5")[MODULE, "image.mask"].ndarray()


def test_raw_data_keeps_its_name_beside_corrected_data(folder, tmp_path):
    write_file(
        tmp_path / "RAW-R0001-AGIPD00-S00000.h5", [SmallModule("DET/DET/0CH0", 2)], 16, 10002, 8, "1.2"
    )
    run = xfel.open_run([folder, tmp_path])
    assert run.legacy_sources == {}
    assert run[LEGACY, "image.data"].shape == (32, 2, 8, 4)
    assert run[MODULE, "image.data"].shape == (28, 8, 4)


def test_summary_counts_a_legacy_name_once(runs):
    summary = json.loads(json.dumps(runs[0].summary()))
    assert summary["trains"] == {"count": 18, "first": 10000, "last": 10017, "suspect": 0}
    assert set(summary["sources"]) == {XGM, f"{XGM}:output", MODULE}
    assert "image.mask" in summary["sources"][MODULE]["keys"]
    assert "trains: 18, 10000 to 10017" in runs[0].info()
    assert f"{LEGACY} -> {MODULE}" in runs[0].info()
    assert "trains: 0\n" in runs[0][:0].info()
    assert runs[0].validate() == []


@pytest.mark.parametrize("key", [KEYS[2], KEYS[3], KEYS[4]])
def test_store(runs, key, tmp_path):
    ours, theirs = (run[key] for run in runs)
    ours[:9].store(tmp_path / "s", partition_size=4, attrs={"shift": "night"})
    store = ours[9:].store(tmp_path / "s", mode="append")
    assert_same(h5d.read(store.path), theirs.ndarray())
    assert_same(store.ids, theirs.train_id_coordinates())
    units = {"units": theirs.units} if theirs.units else {}
    assert store.attrs == {"source": key[0], "key": theirs.key, "shift": "night", **units}


def test_store_a_region_or_no_rows(runs, tmp_path):
    ours, theirs = (run[MODULE, "image.mask"] for run in runs)
    assert_same(h5d.read(ours.store(tmp_path / "roi", roi=np.s_[:3, 1]).path), theirs.ndarray(np.s_[:3, 1]))
    assert h5d.read(ours[:1].store(tmp_path / "none").path).shape == (0, 8, 4)
