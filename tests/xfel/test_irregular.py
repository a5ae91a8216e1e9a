"""Irregular and damaged runs, with answers worked out from the layout."""

import os
import pickle
import time

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist import xfel
from dask_h5dist.xfel import _placing, by_id
from tests.support import assert_same, flip_byte, run_python, spoil_header
from tests.xfel.runs import CAMERA, FRAMES, write_camera

S0, S1, S2 = (f"RAW-R0001-DA01-S0000{n}.h5" for n in range(3))


def frames(path, **options):
    return xfel.open_run(path, **options)[CAMERA, "data.frames"]


def rows(key):
    return list(zip(key.train_id_coordinates().tolist(), key.ndarray().tolist(), strict=True))


def settle():
    """Nothing is kept of a file that has changed within the last tick of the clock."""
    time.sleep(0.03)


def test_wild_ids_stay_exact_and_keep_their_rows(tmp_path):
    huge = 2**63 + 1
    path = write_camera(tmp_path / S0, [10, 11, 0, 999999, 12, 12, 9, huge])
    with pytest.warns(UserWarning, match="Slot 2 of .*S00000"):
        key = frames(path)
    assert rows(key) == [(10, 0), (11, 1), (999999, 3), (12, 4), (12, 5), (9, 6), (huge, 7)]
    assert key.data_counts().to_dict() == {9: 1, 10: 1, 11: 1, 12: 2, 999999: 1, huge: 1}
    assert rows(key[by_id[[huge, 12, -1]]]) == [(12, 4), (12, 5), (huge, 7)]
    assert rows(key[by_id[huge:]]) == [(huge, 7)]
    assert rows(key[by_id[huge + 1 :]]) == rows(key[by_id[1000000:huge]]) == []
    assert key.xarray().trainId.dtype == key.store(tmp_path / "s").ids.dtype == np.uint64
    assert xfel.open_run(path).validate() == [
        f"{path}, slot 2: the train ID is 0, so its rows are left out",
        f"{path}, slot 4: train 12 comes after 999999",
        f"{path}, slot 5: train 12 is repeated",
        f"{path}, slot 6: train 9 comes after 12",
    ]


def test_flags_stay_with_their_slots_past_a_zero(tmp_path):
    path = write_camera(tmp_path / S0, [1, 0, 2, 3], [1, 0, 1, 1], flags=[1, 1, 0, 1])
    assert rows(frames(path, inc_suspect_trains=False)) == [(1, 0), (3, 2)]


def test_a_glob_below_a_folder_with_brackets(tmp_path):
    for folder, train in (("r[1]", 5), ("r1", 6)):
        (tmp_path / folder).mkdir()
        write_camera(tmp_path / folder / S0, [train])
    assert rows(frames(tmp_path / "r[1]" / "*.h5")) == [(5, 0)]


def test_every_first_is_honoured(tmp_path):
    path = write_camera(tmp_path / S0, [1, 2, 3, 4], [2, 0, 1, 2], [1, 2**64 - 1, 9, 4])
    assert rows(frames(path)) == [(1, 1), (1, 2), (3, 9), (4, 4), (4, 5)]
    assert frames(path).dask_array(chunks=2).compute().tolist() == [1, 2, 9, 4, 5]
    gap, overlap = xfel.open_run(path).validate()
    assert "slot 2" in gap and "gap" in gap and "slot 3" in overlap


def test_the_oldest_index_obeys_status(tmp_path):
    with h5py.File(write_camera(tmp_path / S0, [1, 2, 3], first=[0, 0, 2], version="0.5"), "r+") as file:
        index = file[f"INDEX/{CAMERA}/data"]
        del index["count"]
        index["last"], index["status"] = np.array([1, 0, 2], "u8"), np.array([1, 0, 2], "u4")
    assert rows(frames(tmp_path)) == [(1, 0), (1, 1), (3, 2)]


@pytest.mark.parametrize(
    ("version", "flags"), [("0.5", None), ("1.0", [1, 1, 0, 1, 0, 1]), ("1.1", [0, 0, 2, 0, 1, 0])]
)
def test_suspect_trains(tmp_path, version, flags):
    path = write_camera(tmp_path / S0, [5, 6, 99, 7, 7, 8], version=version, flags=flags)
    assert xfel.open_run(path).summary()["trains"]["suspect"] == 2
    assert len(rows(frames(path))) == 6
    assert rows(frames(path, inc_suspect_trains=False)) == [(5, 0), (6, 1), (7, 3), (8, 5)]


def test_files_join_by_train_not_by_name(tmp_path):
    write_camera(tmp_path / S0, [7, 8], data=[70, 80, -1])
    write_camera(tmp_path / S1, [], data=np.zeros((0, 0)))
    write_camera(tmp_path / S2, [5, 7], data=[50, 71, -1])
    assert rows(frames([tmp_path, tmp_path / S0])) == [(5, 50), (7, 71), (7, 70), (8, 80)]
    assert frames(tmp_path)[:0].shape == (0,)
    assert "S00001.h5: this sequence" in xfel.open_run([tmp_path / S0, tmp_path / S2]).validate()[0]


def test_two_versions_of_a_train_are_refused(tmp_path):
    write_camera(tmp_path / S0, [1, 2])
    write_camera(tmp_path / "CORR-R0001-DA01-S00000.h5", [2, 3])
    with pytest.raises(h5d.ArgumentError, match=r"CORR-.*RAW-.*train 2"):
        frames(tmp_path).ndarray()
    assert rows(frames(tmp_path, include="CORR*")) == [(2, 0), (3, 1)]
    with h5py.File(tmp_path / S0, "r+") as file:  # Raw data has fewer keys, and that is no damage.
        del file[FRAMES]
    with pytest.raises(h5d.ArgumentError, match="Open only one"):
        frames(tmp_path).ndarray()


def test_rows_of_another_shape_are_refused(tmp_path):
    write_camera(tmp_path / S0, [1], data=np.ones((1, 2)))
    write_camera(tmp_path / S1, [2], data=np.ones((1, 3)))
    with pytest.raises(h5d.ArgumentError, match="S00001"):
        frames(tmp_path).ndarray()
    assert frames(tmp_path)[1].ndarray().shape == (1, 3)


@pytest.mark.parametrize(("first", "count"), [(19, 2), (2**63 + 5, 1), (1, 2**64 - 1)])
def test_an_index_beyond_the_data_is_damage(tmp_path, first, count):
    key = frames(write_camera(tmp_path / S0, [1, 2], [1, count], [0, first]))
    with pytest.raises(h5d.DamagedError, match=r"Train 2 \(slot 1 of .*S00000"):
        key.ndarray()
    assert rows(key[0]) == [(1, 0)]
    assert any("slot 1: its rows lie outside" in line for line in xfel.open_run(tmp_path).validate())


def test_a_short_index_or_an_absent_dataset_is_damage(tmp_path):
    with pytest.raises(h5d.DamagedError, match="need 3 entries"):
        frames(write_camera(tmp_path / S0, [1, 2, 3], [1, 1]))
    with h5py.File(write_camera(tmp_path / S0, [1]), "r+") as file:
        del file[FRAMES]
    write_camera(tmp_path / S1, [2])
    with pytest.raises(h5d.DamagedError, match=r"S00000.*is absent"):
        frames(tmp_path).ndarray()


def test_an_unreadable_file_is_an_error_unless_skipped(tmp_path):
    write_camera(tmp_path / S0, [1])
    os.truncate(write_camera(tmp_path / S1, [2]), 900)
    with pytest.raises(h5d.DamagedError, match=r"S00001.*skip_unreadable=True"):
        xfel.open_run(tmp_path)
    with pytest.warns(UserWarning, match="S00001"):
        run = xfel.open_run(tmp_path, skip_unreadable=True)
    assert (run.train_ids, list(run.skipped)) == ([1], [tmp_path / S1])
    assert "skipped files: 1" in run.info()
    with pytest.raises(h5d.DamagedError, match="No file"):
        xfel.open_run(tmp_path / S1, skip_unreadable=True)


def test_files_that_change_after_opening(tmp_path):
    run = xfel.open_run(write_camera(tmp_path / S0, [1, 2]))
    key = run[CAMERA, "data.frames"]
    write_camera(tmp_path / S1, [1, 2], data=np.arange(20) + 5).replace(tmp_path / S0)
    assert rows(key) == [(1, 5), (2, 6)]
    write_camera(tmp_path / S1, [1, 2], [2, 0]).replace(tmp_path / S0)
    with pytest.raises(h5d.DamagedError, match="index of"):
        key.ndarray()
    write_camera(tmp_path / S1, [3, 4]).replace(tmp_path / S0)
    with pytest.raises(h5d.DamagedError, match="Open the run again"):
        run[CAMERA, "data.frames"]
    with pytest.raises(h5d.DamagedError, match="Open the run again"):
        key.ndarray()
    (tmp_path / S0).unlink()
    with pytest.raises(h5d.DamagedError, match="S00000"):
        key.ndarray()


def test_a_linked_dataset(tmp_path):
    raw = write_camera(tmp_path / "raw.hdf", [1, 2], data=[5, 6])
    with h5py.File(write_camera(tmp_path / S0, [1, 2]), "r+") as file:
        del file[FRAMES]
        file[FRAMES] = h5py.ExternalLink(raw.name, FRAMES)
    assert xfel.open_run(tmp_path)[CAMERA].keys() == {"data.frames"}
    assert rows(frames(tmp_path)) == [(1, 5), (2, 6)]
    raw.unlink()
    with pytest.raises(h5d.DamagedError, match=r"raw\.hdf"):
        frames(tmp_path)


@pytest.fixture
def compressed(tmp_path):
    data = np.random.default_rng(0).integers(0, 9, (24, 3, 70, 90), "u4")
    options = {"chunks": (4, 1, 70, 90), "compression": "gzip", "compression_opts": 1, "shuffle": True}
    write_camera(tmp_path / S0, range(1, 13), data=data[:14], **options)
    write_camera(tmp_path / S1, range(13, 25), data=data[12:], **options)
    return frames(tmp_path), data


def test_scattered_trains_decode_each_chunk_once(compressed, decodes):
    key, data = compressed
    assert_same(key[::2].ndarray(roi=np.s_[1, :5], decomp_threads=2), data[::2, 1, :5])
    assert len(decodes) == 6
    assert key[::2].dask_array().chunks[0] == (6, 6)


def test_out_processes_and_threads(compressed):
    key, data = compressed
    out = np.empty(data.shape, "i8")
    assert key.ndarray(out=out, decomp_threads=3) is out
    assert_same(out, data.astype("i8"))
    assert_same(key[::5].xarray(read_procs=2).values, data[::5])


def test_on_workers(compressed, client):
    key, data = compressed
    assert_same(pickle.loads(pickle.dumps(key))[3:20].dask_array().compute(), data[3:20])


def test_a_corrupt_chunk_raises_and_an_absent_one_is_filled(compressed, tmp_path):
    flip_byte(tmp_path / S1, FRAMES)
    with pytest.raises(h5d.DamagedError, match="S00001"):
        compressed[0].ndarray()
    with h5py.File(write_camera(tmp_path / S2, [30, 31]), "r+") as file:
        del file[FRAMES]
        file.create_dataset(FRAMES, (2,), "i4", chunks=(1,), compression="gzip", fillvalue=-7)[1] = 3
    assert rows(frames(tmp_path / S2)) == [(30, -7), (31, 3)]


def test_strings_fill_out(tmp_path):
    key = frames(write_camera(tmp_path / S0, [1, 2], data=["on", "μ"]))
    out = np.empty(2, object)
    assert key.ndarray(out=out) is out
    assert out.tolist() == key.dask_array().compute().tolist() == ["on", "μ"]


def test_nested_and_array_fields(tmp_path):
    data = np.zeros(2, [("at", [("x", "f4")]), ("wave", "i2", (3,))])
    data["at"]["x"], data["wave"] = [1, 2], [[1, 2, 3], [4, 5, 6]]
    key = frames(write_camera(tmp_path / S0, [1, 2], data=data))
    for found in (key.xarray(), key.dask_array(labelled=True).compute()):
        assert_same(found["at/x"], data["at"]["x"])
        assert_same(found["wave"], data["wave"])


def test_reading_changes_neither_the_run_nor_the_process(tmp_path):
    before = write_camera(tmp_path / S0, [1]).read_bytes()
    code = """
        import resource
        limits = (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        h5d.xfel.open_run(sys.argv[1])[sys.argv[2], "data.frames"].ndarray()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits and "extra_data" not in sys.modules
    """
    run_python(code, tmp_path, CAMERA)
    assert (os.listdir(tmp_path), (tmp_path / S0).read_bytes()) == ([S0], before)


def test_is_run(tmp_path):
    store = h5d.store(np.arange(3), tmp_path / "store")
    assert not any(map(xfel.is_run, [tmp_path, tmp_path / "none", store.path, store.master, __file__]))
    path = write_camera(tmp_path / "renamed.h5", [1])
    assert xfel.is_run(path) and xfel.is_run(tmp_path)
    with pytest.raises(h5d.FormatError, match="not a European XFEL file"):
        xfel.open_run(store.path)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda run: xfel.open_run(700000, 1), h5d.ArgumentError, "numbers are not looked up"),
        (lambda run: xfel.open_run([]), h5d.ArgumentError, "empty"),
        (lambda run: xfel.open_run(run.files[0].parent / "none"), h5d.NotFoundError, "check the path"),
        (lambda run: xfel.open_run(run.files, include="*LPD*"), h5d.NotFoundError, "matches no file"),
        (lambda run: run["A/B/CAM"], h5d.UnknownNameError, "Did you mean 'A/B/CAM:out'"),
        (lambda run: run[CAMERA, "data.frame"], h5d.UnknownNameError, "Did you mean 'data.frames'"),
        (lambda run: run[CAMERA, "data"], h5d.UnknownNameError, "no key 'data'"),
        (lambda run: run[CAMERA, 0], h5d.SelectionError, r"run\[source, key\]"),
        (lambda run: run[10001], h5d.SelectionError, "by_id"),
        (lambda run: run[by_id[[1.0]]], h5d.SelectionError, "integer"),
        (lambda run: run[CAMERA, "data.frames"][0, 1], h5d.SelectionError, "tuple"),
        (lambda run: run[run[CAMERA, "data.frames"].xarray()], h5d.SelectionError, "mask"),
        (lambda run: run[CAMERA, "data.frames"].xarray(3), h5d.ArgumentError, "list of names"),
        (lambda run: run[CAMERA, "data.frames"].xarray([3]), h5d.ArgumentError, "list of names"),
        (lambda run: run.split_trains(), h5d.ArgumentError, "parts"),
        (lambda run: run.split_trains(0), h5d.ArgumentError, "parts=0.*at least 1"),
        (lambda run: run[CAMERA, "data.frames"].xarray(["x"]), h5d.ArgumentError, "expected 0"),
        (lambda run: run[CAMERA, "data.frames"].ndarray(out=np.empty(3, int)), h5d.ArgumentError, "shape"),
    ],
)
def test_bad_input(tmp_path, call, error, message):
    run = xfel.open_run(write_camera(tmp_path / S0, [1, 2]))
    with pytest.raises(error, match=message):
        call(run)


def test_a_lazy_array_never_labels_the_rows_of_a_rewritten_file(tmp_path):
    write_camera(tmp_path / S0, [1, 2])
    write_camera(tmp_path / S1, [3, 4])
    lazy = frames(tmp_path).dask_array(labelled=True)
    write_camera(tmp_path / "new", [3, 4], data=np.arange(20) + 5).replace(tmp_path / S1)
    assert lazy.values.tolist() == [0, 1, 5, 6]
    write_camera(tmp_path / "new", [8, 9]).replace(tmp_path / S1)
    assert lazy.sel(trainId=2).compute() == 1
    with pytest.raises(h5d.DamagedError, match=r"S00001.*Open the run again"):
        lazy.sel(trainId=3).compute()


def test_choosing_a_train_searches_only_the_files_around_it(tmp_path, monkeypatch):
    for name, ids in ((S0, [1, 2]), (S1, [4, 3]), (S2, [5, 6])):
        write_camera(tmp_path / name, ids)
    searched, among = [], _placing._among
    monkeypatch.setattr(
        _placing, "_among", lambda ids, trains: searched.append(ids.tolist()) or among(ids, trains)
    )
    assert rows(frames(tmp_path)[by_id[3]]) == [(3, 1)]
    assert searched == [[4, 3]]


def test_info_names_absent_sequence_files(tmp_path):
    write_camera(tmp_path / S0, [1])
    write_camera(tmp_path / S2, [3])
    assert xfel.open_run(tmp_path).info().endswith(f"absent sequence files: 1\n  {tmp_path / S1}")


def test_a_run_value_of_several_runs_is_refused(tmp_path):
    for number in (1, 2):
        with h5py.File(write_camera(tmp_path / f"RAW-R000{number}-DA01-S00000.h5", [number]), "r+") as file:
            file[f"RUN/{CAMERA}/gain"] = [number]
    assert xfel.open_run(tmp_path, include="*R0002*").get_run_value(CAMERA, "gain") == 2
    with pytest.raises(h5d.ArgumentError, match=r"runs \[1, 2\]"):
        xfel.open_run(tmp_path).get_run_value(CAMERA, "gain")


def test_files_in_other_units(tmp_path):
    for name, ids, prefix in ((S0, [1, 2], "m"), (S1, [3, 4], "k")):
        with h5py.File(write_camera(tmp_path / name, ids), "r+") as file:
            file[FRAMES].attrs.update(unitSymbol="J", metricPrefixSymbol=prefix)
    key = frames(tmp_path)
    assert (key[:2].units, key[2:].xarray().units) == ("mJ", "kJ")
    with pytest.warns(UserWarning, match="S00001.h5 has metricPrefixSymbol='k', not 'm'"):
        assert key.ndarray().tolist() == [0, 1, 0, 1]
    with pytest.raises(h5d.ArgumentError, match="metricPrefixSymbol"):
        key.store(tmp_path / "s")
    with pytest.raises(h5d.ArgumentError, match="metricPrefixSymbol"), pytest.warns(UserWarning):
        key.xarray()


def test_small_keys_share_their_index_and_yet_follow_the_file(tmp_path, monkeypatch):
    with h5py.File(write_camera(tmp_path / S0, [1, 2], first=[3, 0]), "r+") as file:
        file[FRAMES + "2"], file[FRAMES + "3"] = np.arange(20) + 50, np.arange(2)
    settle()
    run = xfel.open_run(tmp_path)
    key = run[CAMERA, "data.frames"]
    key.ndarray()[:] = -1
    with monkeypatch.context() as patch:
        patch.setattr(h5py.File, "__init__", None)
        patch.setattr(_placing, "_place", None)
        assert (key.ndarray().tolist(), run[CAMERA, "data.frames2"].ndarray().tolist()) == ([3, 0], [53, 50])
    with pytest.raises(h5d.DamagedError, match="which has 2"):
        run[CAMERA, "data.frames3"].ndarray()
    with h5py.File(tmp_path / S0, "r+") as file:
        file[FRAMES][0] = 9
        assert key.ndarray().tolist() == [3, 9]
        file[f"INDEX/{CAMERA}/data/first"][0] = 4
        assert run[CAMERA, "data.frames"].ndarray().tolist() == [4, 9]


def test_a_linked_key_is_never_taken_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path)
    write_camera("raw.hdf", [1])
    with h5py.File(write_camera(tmp_path / "run" / S0, [1]), "r+") as file:
        del file[FRAMES]
        file[FRAMES] = h5py.ExternalLink("raw.hdf", FRAMES)
    with pytest.raises(h5d.DamagedError, match=r"raw\.hdf"):
        frames(tmp_path / "run")


def test_a_small_key_is_not_cut_short_by_a_file_whose_rows_are_unmapped(tmp_path):
    write_camera(tmp_path / S0, [1, 2])
    with h5py.File(write_camera(tmp_path / S1, [3, 4]), "r+") as file:
        del file[FRAMES]
        file.create_virtual_dataset(FRAMES, h5py.VirtualLayout((20,), "i8"), fillvalue=-1)
    settle()
    assert rows(frames(tmp_path)) == [(1, 0), (2, 1), (3, -1), (4, -1)]


def test_a_file_that_is_rewritten_with_its_old_time_gives_no_old_rows(tmp_path):
    """As `cp -p` can leave it, and as a file system does whose clock is coarse."""
    path = write_camera(tmp_path / S0, [1, 2])
    settle()
    run, before = xfel.open_run(path), path.stat()
    key = run[CAMERA, "data.frames"]
    with h5py.File(path, "r+") as file:
        file[FRAMES][:], file[f"INDEX/{CAMERA}/data/first"][:] = np.arange(20) + 50, [1, 0]
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows(run[CAMERA, "data.frames"]) == [(1, 51), (2, 50)]
    with pytest.raises(h5d.DamagedError, match="has changed"):
        key.ndarray()


def test_a_small_key_is_not_read_from_the_cache_of_an_open_handle(tmp_path):
    with h5py.File(path := write_camera(tmp_path / S0, [1, 2])) as file:
        held = file[FRAMES]
        assert held[0] == 0
        with open(path, "r+b") as raw:
            raw.seek(held.id.get_offset())
            raw.write(np.int64(9).tobytes())
        settle()
        assert rows(frames(path)) == [(1, 9), (2, 1)]


def test_a_pickled_run_does_not_grow_with_use(tmp_path):
    run = xfel.open_run(write_camera(tmp_path / S0, range(1, 2000), data=np.arange(2000)))
    size = len(pickle.dumps(run))
    run[CAMERA, "data.frames"].ndarray()
    assert len(pickle.dumps(run)) < size + 200


def test_a_damaged_key_is_not_taken_for_an_absent_one(tmp_path):
    write_camera(tmp_path / S0, [1, 2])
    spoil_header(write_camera(tmp_path / S1, [3, 4]), FRAMES)
    with pytest.raises(h5d.DamagedError, match=f"{S1} cannot be read"):
        frames(tmp_path)
    assert f"{S1} cannot be read" in xfel.open_run(tmp_path).validate()[0]


@pytest.mark.parametrize("name", ["dataFormatVersion", "auxiliarySources"])
def test_damaged_metadata_is_not_taken_for_an_older_format(tmp_path, name):
    path = write_camera(tmp_path / S0, [1, 2, 3], flags=[1, 0, 1])
    with h5py.File(path, "r+") as file:
        file.create_group("METADATA/auxiliarySources")
    spoil_header(path, f"METADATA/{name}")
    with pytest.raises(h5d.DamagedError, match=S0):
        frames(path, inc_suspect_trains=False)
