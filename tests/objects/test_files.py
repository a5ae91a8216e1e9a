import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

from dask_h5dist import objects
from dask_h5dist._objects import toplevel
from dask_h5dist.errors import (
    ArgumentError,
    DamagedError,
    ExistsError,
    FormatError,
    NotFoundError,
    UnsupportedError,
)
from tests.objects.checks import snapshot

BAD = {"fine": np.arange(3), "bad": object()}


def test_failed_dump_to_a_path_keeps_the_previous_file(path):
    with pytest.raises(UnsupportedError):
        objects.dump(BAD, path)
    assert os.listdir(path.parent) == []
    objects.dump({"step": 1}, path)
    objects.dump({"step": 2}, path)
    with pytest.raises(UnsupportedError):
        objects.dump(BAD, path)
    assert objects.load(path) == {"step": 2}
    assert os.listdir(path.parent) == [path.name]


def test_full_disk_keeps_the_previous_file(path):
    objects.dump({"step": np.arange(2)}, path, observables=["step"])
    script = f"""
import resource, numpy
from dask_h5dist import objects, errors
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
path, rows = {str(path)!r}, {{"step": numpy.arange(100_000)}}
for write in (lambda: objects.dump(rows, path), lambda: objects.extend(path, rows)):
    try:
        write()
    except errors.WriteError:
        print("refused")
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        == "refused\n" * 2
    )
    assert objects.load(path)["step"].tolist() == [0, 1]
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("beside_an_object", [False, True])
def test_other_files_are_replaced_only_on_request(path, beside_an_object):
    if beside_an_object:
        objects.dump({"a": 1}, path)
    with h5py.File(path, "a") as file:
        file["precious"] = 1
    with pytest.raises(ExistsError, match="overwrite=True"):
        objects.dump(1, path)
    objects.dump(1, path, overwrite=True)
    assert objects.load(path) == 1


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("failure", ["value", "last step"])
def test_failed_dump_into_a_group_changes_nothing(group, overwrite, failure, monkeypatch):
    group["other"], group.attrs["note"] = [1, 2], "mine"
    before, copy = snapshot(group), toplevel.copy_attribute

    def interrupt(source, target, name):
        if name == "h5dist_strategy":
            raise KeyboardInterrupt
        copy(source, target, name)

    monkeypatch.setattr(toplevel, "copy_attribute", interrupt)
    with pytest.raises(UnsupportedError if failure == "value" else KeyboardInterrupt):
        objects.dump(BAD if failure == "value" else {"é": 1}, group, overwrite=overwrite)
    assert snapshot(group) == before


def test_group_keeps_its_other_contents(group):
    group["other"] = 1
    with pytest.raises(ExistsError, match="other"):
        objects.dump({"a": 1, "other": 2}, group)
    objects.dump({"z": 1, "a": 2}, group)
    assert list(objects.load(group).items()) == [("z", 1), ("a", 2)]
    assert group["other"][()] == 1
    with pytest.raises(ExistsError, match="already holds an object"):
        objects.dump([], group)
    objects.dump([3], group, overwrite=True)
    assert (objects.load(group), list(group)) == ([3], ["value"])


def test_write_value_leaves_nothing_on_failure(group):
    with pytest.raises(UnsupportedError, match=r"settings\['bad'\]"):
        objects.write_value(group, "settings", BAD)
    assert list(group) == []
    objects.write_value(group, "settings", 1)
    with pytest.raises(ExistsError):
        objects.write_value(group, "settings", 2)
    assert objects.read_value(group["settings"]) == 1


def test_file_of_several_objects_loads_as_a_dict_while_it_is_open(group):
    objects.dump([1], group)
    objects.dump({"a": 2}, group.file.create_group("second"))
    assert objects.load(group.file.filename) == {"run": [1], "second": {"a": 2}}
    assert group["value"][0] == 1


def test_unusable_targets(path):
    with pytest.raises(NotFoundError):
        objects.load(path)
    with pytest.raises(ArgumentError, match="folder"):
        objects.dump(1, path.parent)
    with pytest.raises(ArgumentError, match="path or an h5py group"):
        objects.dump(path, {"swapped": 1})
    path.write_text("text")
    with pytest.raises(FormatError, match="not an HDF5 file"):
        objects.load(path)
    assert not objects.is_object(path)
    with h5py.File(path, "w") as file:
        file["data"] = [1]
    with pytest.raises(ArgumentError, match="closed"):
        objects.load(file)
    with h5py.File(path) as file, pytest.raises(ArgumentError, match="reading only"):
        objects.dump(1, file)
    with pytest.raises(FormatError, match="holds no object"):
        objects.load(path)
    assert not objects.is_object(path)
    os.truncate(path, 1000)
    with pytest.raises(DamagedError):
        objects.load(path)


def test_describe(group):
    value = {
        "run": {"name": "a\nb", (1, 2): None},
        "e": np.zeros(3, "M8[s]"),
        "mixed": [1, "x"],
        "code": print,
    }
    objects.dump(value, group, observables=["e"], allow_pickle=True)
    del group["mixed"]
    *lines, lost, last = objects.describe(group).splitlines()
    assert lines == [
        "/run: dict",
        "├── run: dict",
        "│   ├── name: str = 'a\\nb'",
        "│   └── (1, 2): none",
        "├── e: numpy datetime64[s] (3,), observable",
    ]
    assert lost.startswith("├── mixed: unreadable")
    assert last == "└── code: pickle"


def test_describe_shortens_long_listings(path):
    objects.dump([None] * 60, path)
    assert objects.describe(path).splitlines()[-2:] == ["├── 49: none", "└── ... and 10 more"]
