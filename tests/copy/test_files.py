import os
import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest
from click.testing import CliRunner

import dask_h5dist as h5d
from dask_h5dist._cli import main
from dask_h5dist._copy import datasets, routes
from tests.copy.compare import contents, h5diff
from tests.support import assert_same, flip_byte, stored_chunks

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FRAMES = np.random.default_rng(0).poisson(9, (21, 100, 90)).astype("u2")
CODINGS = [{}, {"compression": "gzip"}, {"compression": None, "chunks": 2}, {"chunks": "auto"}]


@pytest.fixture
def frames(tmp_path):
    with h5py.File(path := tmp_path / "frames.h5", "w") as file:
        file.create_dataset("data", data=FRAMES, chunks=(4, 50, 50), compression="gzip", shuffle=True)
        file["flat"] = FRAMES
    return path


@pytest.fixture
def everything(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = [1, 2]
    with h5py.File(path := tmp_path / "all.h5", "w", track_order=True, userblock_size=1024) as file:
        group = file.create_group("z", track_order=True)
        data = group.create_dataset("é", data=FRAMES, chunks=(5, 64, 64), compression="lzf", track_order=True)
        file["point"] = np.dtype([("x", "f4"), ("y", ">i2")])
        file["point"].attrs["note"] = "named"
        group.create_dataset("points", data=np.ones(999, file["point"].dtype), dtype=file["point"])
        group.attrs.create("origin", np.zeros((), file["point"].dtype), dtype=file["point"])
        file["hard"], group["up"], file[b"latin-\xe9"] = data, file["/"], 1.5
        file["soft"], file["dangling"] = h5py.SoftLink("/z/é"), h5py.SoftLink("nowhere")
        file["external"] = h5py.ExternalLink("other.h5", "/x")
        file["time"] = np.arange(21.0)
        file["time"].make_scale("time")
        data.dims[0].attach_scale(file["time"])
        data.dims[1].label = "y"
        for number in range(12, 0, -1):  # More than fit into the object's header.
            data.attrs[f"a{number}"] = number
        file.attrs.update(
            text=["a", ""], none=h5py.Empty("f4"), to=data.ref, part=data.regionref[2:4, 5, ::7]
        )
        file.create_dataset("refs", data=[group.ref, h5py.Reference(), file.ref] * 400, dtype=h5py.ref_dtype)
        file.create_dataset("parts", (3,), h5py.regionref_dtype)[1] = file["time"].regionref[[1, 5]]
        record = np.dtype([("n", "u1"), ("to", h5py.ref_dtype), ("word", h5py.string_dtype())])
        file["records"] = np.array([(1, data.ref, "one"), (2, group.ref, "two")], record)
        file.create_dataset("words", data=["ab", "", "ü"] * 400, chunks=(7,), compression="gzip")
        file.create_dataset("ragged", (2, 2), h5py.vlen_dtype("i2"))[1, 0] = [1, 2, 3]
        file.create_dataset("vectors", (700,), np.dtype(("f4", (3,))))[5] = [1, 2, 3]
        file.create_dataset(
            "colours", data=np.arange(5000) % 2, dtype=h5py.enum_dtype({"r": 0, "g": 1}, "u1")
        )
        file.create_dataset("labels", (4,), h5py.string_dtype(), fillvalue="none", chunks=(3,))[::3] = "set"
        file["null"], file["empty"] = h5py.Empty("i4"), np.zeros((0, 3))
        file.create_dataset("unwritten", (2000,), "f8", fillvalue=7)
        file.create_dataset("growing", (0, 3), "i4", maxshape=(None, 3))
        file.id.set_comment(b"z", b"a comment")
    with open(path, "r+b") as raw:
        raw.write(b"the user's block")
    return path


@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_a_whole_hierarchy(everything, coding):
    out = h5d.copy(everything, "out.h5", **coding)
    assert contents(out) == contents(everything)
    with h5py.File(out) as file:
        assert file["hard"].dims[0][0] == file["time"]
        assert h5py.h5ds.is_attached(file["hard"].id, file["time"].id, 0)
        assert h5py.Datatype(file["z/points"].id.get_type()).attrs["note"] == "named"
        assert file.id.get_comment(b"z") == b"a comment"
        assert not file["unwritten"].id.get_storage_size()
    assert sorted(os.listdir()) == ["all.h5", "other.h5", "out.h5"]


@pytest.mark.parametrize("coding", [{}, {"compression": "gzip"}], ids=str)
def test_chunks_that_need_not_change_are_moved(frames, decodes, coding):
    flip_byte(frames)  # So that coding it again could not give the same bytes.
    assert stored_chunks(h5d.copy(frames, "out.h5", **coding)) == stored_chunks(frames)


def test_damage_stops_a_recoding_and_leaves_what_was_there(frames):
    before = h5d.copy(frames, "out.h5").read_bytes()
    flip_byte(frames, chunk=5)
    with pytest.raises(h5d.DamagedError, match="chunk 5"):
        h5d.copy(frames, "out.h5", compression="zstd", overwrite=True)
    assert sorted(os.listdir()) == ["frames.h5", "out.h5"]
    assert (frames.parent / "out.h5").read_bytes() == before


def test_lazily_on_a_cluster(frames, client, monkeypatch):
    monkeypatch.setattr(datasets, "TASK_BYTES", 150_000)
    monkeypatch.setattr(routes, "_BLOCK_BYTES", 100_000)
    lazy = h5d.copy(frames, "out.h5", chunks={"data": (3, 70, 20)}, compute=False)
    assert not os.path.exists("out.h5")
    out = lazy.compute()
    assert h5diff(frames, out) == ""
    with h5py.File(out) as file:
        assert (file["data"].chunks, file["data"].compression, file["flat"].chunks) == (
            (3, 70, 20),
            "gzip",
            None,
        )


def test_a_level_is_recorded_and_used(tmp_path):
    with h5py.File("in.h5", "w") as file:
        file["data"] = np.frombuffer(" ".join(str(n * n % 977) for n in range(40_000)).encode(), "u1")
    quick, small = (h5d.copy("in.h5", f"{n}.h5", compression="gzip", level=n) for n in (1, 9))
    assert small.stat().st_size < quick.stat().st_size
    with h5py.File(small) as file:
        assert file["data"].compression_opts == 9
    assert contents(small) == contents("in.h5")


@pytest.mark.parametrize("chunks", [None, (7, 300)])
def test_sparse_data_stays_sparse_and_grows_with_its_fill_value(chunks):
    with h5py.File("in.h5", "w") as file:
        data = file.create_dataset(
            "data", (10**9, 500), "i4", chunks=(10, 200), maxshape=(None, None), fillvalue=5
        )
        data[12:31, 390:] = data[-1, -1] = 1
    with h5py.File(h5d.copy("in.h5", "out.h5", compression="gzip", chunks=chunks), "r+") as file:
        data = file["data"]
        assert data.id.get_num_chunks() == (12 if chunks else 7)
        data.resize((10**9 + 3, 700))
        expected = np.full((40, 700), 5, "i4")
        expected[12:31, 390:500] = 1
        assert_same(data[:40], expected)
        assert np.argwhere(data[-9:] != 5).tolist() == [[5, 499]]


@pytest.mark.parametrize("coding", CODINGS[:2], ids=str)
def test_an_index_that_hdf5_lists_wrongly(coding):
    with h5py.File("in.h5", "w", libver="latest") as file:
        data = file.create_dataset(
            "data", (9, 40), "i4", chunks=(2, 3), maxshape=(9, None), compression="lzf"
        )
        data[2:, 5:31] = np.arange(7 * 26).reshape(7, 26)
    assert contents(h5d.copy("in.h5", "out.h5", **coding)) == contents("in.h5")


@pytest.mark.parametrize(
    "filters",
    [hdf5plugin.Bitshuffle(), hdf5plugin.Bitshuffle(64, "zstd"), hdf5plugin.Zfp(rate=8), hdf5plugin.BZip2()],
    ids=["bitshuffle", "bitshuffle-zstd", "zfp", "bzip2"],
)
def test_filters_of_plugins(filters):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", data=FRAMES[:5].astype("f4"), chunks=(2, 100, 90), **filters)
    assert stored_chunks(h5d.copy("in.h5", "same.h5")) == stored_chunks("in.h5")
    assert (
        contents("same.h5") == contents(h5d.copy("in.h5", "gzip.h5", compression="gzip")) == contents("in.h5")
    )
    if isinstance(filters, hdf5plugin.Bitshuffle):
        assert contents(h5d.copy("in.h5", "rows.h5", chunks=1)) == contents("in.h5")
    else:
        with pytest.raises(h5d.ArgumentError, match="choose a compression"):
            h5d.copy("in.h5", "rows.h5", chunks=1)


def test_types_that_numpy_lacks_keep_their_bytes():
    wide, text = h5py.h5t.STD_I64LE.copy(), h5py.h5t.C_S1.copy()
    wide.set_size(16)
    text.set_size(16)  # Terminated by a null, yet full, which a conversion would cut short.
    cells = np.random.default_rng(0).integers(1, 128, (20_000, 16), "u1").view("V16")[:, 0]
    with h5py.File("in.h5", "w") as file:
        for name, kind in ((b"wide", wide), (b"text", text)):
            data = h5py.h5d.create(file.id, name, kind, h5py.h5s.create_simple(cells.shape))
            data.write(h5py.h5s.ALL, h5py.h5s.ALL, cells, mtype=kind)
    with h5py.File(h5d.copy("in.h5", "out.h5", compression="gzip")) as file:
        for name, kind in ((b"wide", wide), (b"text", text)):
            data, found = h5py.h5d.open(file.id, name), np.empty_like(cells)
            data.read(h5py.h5s.ALL, h5py.h5s.ALL, found, mtype=kind)
            assert data.get_type() == kind and data.get_create_plist().get_nfilters() == 2
            assert found.tobytes() == cells.tobytes()


def test_new_chunks_for_text_that_is_partly_written():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("names", (4,), h5py.string_dtype(), fillvalue="none", chunks=(2,))[0] = "first"
    with h5py.File(h5d.copy("in.h5", "out.h5", chunks=4)) as file:
        assert file["names"][...].tolist() == [b"first", b"none", b"none", b"none"]


def test_a_reference_to_a_deleted_object_becomes_null():
    with h5py.File("in.h5", "w") as file:
        file["kept"], file["gone"] = 1, 2
        file["kept"].attrs["to"] = file["gone"].ref
        del file["gone"]
    with (
        pytest.warns(UserWarning, match="/kept@to lead to nothing"),
        h5py.File(h5d.copy("in.h5", "out.h5")) as file,
    ):
        assert not file["kept"].attrs["to"]


@pytest.mark.parametrize("kind", ["virtual", "external"])
def test_values_in_other_files(frames, kind):
    with h5py.File("in.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout((22, 100, 90), "u2")
            layout[1:] = h5py.VirtualSource("frames.h5", "data", FRAMES.shape)
            file.create_virtual_dataset("data", layout, fillvalue=3)
        else:
            file.create_dataset("data", data=FRAMES, external=[("frames.raw", 16, FRAMES.nbytes)])
    expected, needed = contents("in.h5"), "frames.h5" if kind == "virtual" else "frames.raw"
    beside = h5d.copy("in.h5", "beside.h5", compression="gzip")
    assert contents(beside) == expected and beside.stat().st_size < 5000
    for target in ("far/out.h5", needed):
        with pytest.raises(h5d.ArgumentError, match=f"values in {needed}.*inline=True"):
            h5d.copy("in.h5", target, overwrite=True)
    h5d.copy("in.h5", "far/inline.h5", inline=True, compression="gzip")
    shutil.move(needed, "far")
    assert contents("far/inline.h5") == expected
    with pytest.raises(h5d.DamagedError):
        h5d.copy("in.h5", "lost.h5", inline=True)
    shutil.copy(f"far/{needed}", ".")
    assert_same(h5d.read(h5d.copy("in.h5", "far/out.h5")), h5d.read("in.h5"))


def test_an_external_link_that_the_copy_cannot_follow_is_named(everything):
    with pytest.warns(UserWarning, match="/external .* need other.h5"):
        h5d.copy(everything, "far/out.h5")


def test_in_place(frames):
    expected, size = contents(frames), frames.stat().st_size
    h5d.copy(frames, frames, compression="gzip", overwrite=True)
    assert contents(frames) == expected and frames.stat().st_size < size


@pytest.mark.parametrize("coding", CODINGS[::2], ids=str)
def test_a_source_that_changes_meanwhile(frames, coding):
    lazy = h5d.copy(frames, "out.h5", compute=False, **coding)
    with h5py.File(frames, "r+") as file:
        file["flat"][0] = 0
    with pytest.raises(h5d.ConflictError, match="changed while"):
        lazy.compute()
    assert not os.path.exists("out.h5")


def test_a_source_that_is_open_for_writing(frames):
    with h5py.File(frames, "r+") as file:
        file["data"][0] = 7
        assert (h5d.read(h5d.copy(frames, "out.h5", compression="lz4"), "data", rows=0) == 7).all()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"compression": "zip"}, h5d.ArgumentError, "'keep', 'gzip'"),
        ({"level": 3}, h5d.ArgumentError, "needs compression"),
        ({"compression": "gzip", "level": 10}, h5d.ArgumentError, "1 to 9"),
        ({"chunks": 0}, h5d.ArgumentError, "positive"),
        ({"chunks": (1, 2)}, h5d.ArgumentError, "none has 2 axes"),
        ({"chunks": {"date": 1}}, h5d.UnknownNameError, "/data"),
        ({"chunks": {"data": (1, 2)}}, h5d.ArgumentError, "has 3 axes"),
        ({"format": "tiff"}, h5d.ArgumentError, "hdf5"),
        ({"plain": True}, h5d.ArgumentError, "from a store"),
        ({"target": "frames.h5"}, h5d.ExistsError, "overwrite=True"),
        ({"target": ".", "format": "hdf5", "overwrite": True}, h5d.ExistsError, "not a file"),
        ({"source": "absent.h5"}, h5d.NotFoundError, "absent.h5"),
        ({"source": __file__}, h5d.FormatError, "not an HDF5 file"),
    ],
)
def test_bad_arguments(frames, options, error, words):
    with pytest.raises(error, match=words):
        h5d.copy(**{"source": frames, "target": "out.h5", **options})
    assert os.listdir() == ["frames.h5"]


def test_the_command(frames):
    def run(line):
        return CliRunner().invoke(main, ["copy", "frames.h5", "out.h5", *line.split()])

    assert run("--compression gzip --level 2 --chunks data=1,100,45 --chunks flat=3").output.startswith(
        "Copied to"
    )
    with h5py.File("out.h5") as file:
        found = [(file[name].chunks, file[name].compression_opts) for name in ("data", "flat")]
    assert found == [((1, 100, 45), 2), ((3, 100, 90), 2)]
    assert "pass --overwrite" in run("").output
    assert run("--overwrite --chunks 1 --chunks data=2").exit_code == 2


@pytest.mark.parametrize("coding", CODINGS[:2], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "pyfive/references.hdf5",
        "pyfive/h5netcdf_test.hdf5",
        "jhdf/compound_datasets_latest.hdf5",
        "hdf5-testfiles/h5fc_edge_v3.h5",
        "hdf5-json/h5ex_d_nbit.h5",
        "MAT.jl/partial.mat",
    ],
)
def test_public_files(corpus, name, coding):
    out = h5d.copy(corpus / name, "out.h5", **coding)
    assert contents(out) == contents(corpus / name)
    h5diff(corpus / name, out)


def test_a_file_never_replaces_the_data_that_it_links_to():
    h5d.to_hdf5(np.arange(3), "frames.h5")
    with h5py.File("master.h5", "w") as file:
        file["frames"] = h5py.ExternalLink("frames.h5", "data")
        file["again"] = h5py.ExternalLink("master.h5", "frames")
    with pytest.raises(h5d.ArgumentError, match="links to data in"):
        h5d.copy("master.h5", "frames.h5", overwrite=True)
    with h5py.File(h5d.copy("master.h5", "master.h5", overwrite=True)) as file:
        assert file["frames"][...].tolist() == [0, 1, 2]


@pytest.mark.parametrize("compression", ["keep", "zstd"])
def test_a_source_that_is_replaced_is_not_called_damaged(frames, compression):
    lazy = h5d.copy(frames, "out.h5", compression=compression, compute=False)
    os.replace(h5d.to_hdf5(np.arange(3), "short.h5"), frames)
    with pytest.raises(h5d.ConflictError, match="changed while"):
        lazy.compute()


def test_mode_w_overwrites(frames):
    h5d.copy(frames, "out.h5")
    with pytest.raises(h5d.ExistsError):
        h5d.copy(frames, "out.h5", mode="w-")
    with h5py.File(h5d.copy(frames, "out.h5", mode="w", compression="lzf")) as file:
        assert file["data"].compression == "lzf"
