import pytest

from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader, ScratchWriter

SEGMENTS = [b"", b"abc", b"", b"", b"de", b"f", b""]


@pytest.fixture
def path(tmp_path):
    with ScratchWriter(tmp_path / "scratch") as file:
        file.append()
        file.append(b"a", b"bc")
        file.skip_to(4)
        file.append(b"de")
        file.append(b"f")
        file.skip_to(7)
    return tmp_path / "scratch"


def test_segments_read_back_one_by_one_and_in_ranges(path):
    with ScratchReader(path) as file:
        file.check()
        assert list(file) == [file.segment(number) for number in range(file.count)] == SEGMENTS
        for start in range(8):
            for stop in range(start, 8):
                assert file.read(range(start, stop)) == SEGMENTS[start:stop]
                assert file.sizes(range(start, stop)).tolist() == list(map(len, SEGMENTS[start:stop]))
        with pytest.raises(DamagedScratchError):
            file.segment(7)


def test_any_damage_is_found(path):
    sound = path.read_bytes()
    flipped = [sound[:n] + bytes([sound[n] ^ 1]) + sound[n + 1 :] for n in range(len(sound))]
    for damaged in (*flipped, *(sound[:n] for n in range(len(sound))), bytes(len(sound))):
        path.write_bytes(damaged)
        with pytest.raises(DamagedScratchError), ScratchReader(path) as file:
            file.check()


def test_a_failed_write_leaves_no_sound_file(tmp_path):
    with pytest.raises(ZeroDivisionError), ScratchWriter(tmp_path / "scratch") as file:
        file.append(b"some bytes")
        file.append(1 / 0)
    with pytest.raises(DamagedScratchError):
        ScratchReader(tmp_path / "scratch")
