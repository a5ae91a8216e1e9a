"""All that h5py shows of a file, as plain values to compare."""

import shutil
import subprocess

import h5py
import numpy as np
import pytest


def plain(value, file):
    if isinstance(value, h5py.RegionReference):
        return (file[value].name, plain(file[value][value], file)) if value else None
    if isinstance(value, h5py.Reference):
        return file[value].name if value else None
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return [plain(value[name], file) for name in value.dtype.names]
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.shape, [plain(item, file) for item in value.flat]
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, str(value.dtype), value.tobytes()
    return value


def contents(path, most=1 << 24):
    """In h5py's order, which is that of creation where the file tracks it. Large datasets give their ends."""
    found, seen = [], {}

    def describe(node, name):
        if (first := seen.setdefault(node.id, name)) != name:
            return found.append((name, "the same as", first))
        for key in node.attrs:
            kind = node.attrs.get_id(key).get_type()
            found.append((name, key, kind.dtype, kind.committed(), plain(node.attrs[key], file)))
        if isinstance(node, h5py.Dataset):
            kind = node.id.get_type()
            found.append((name, node.shape, node.maxshape, node.dtype, kind.get_class(), kind.committed()))
            keys = [()] if not node.shape or node.size <= most else [np.s_[:64], np.s_[-64:]]
            found.extend((name, plain(node[key], file)) for key in keys)
        for key in node if isinstance(node, h5py.Group) else ():
            link = node.get(key, getlink=True) if isinstance(key, str) else h5py.HardLink()  # Not UTF-8.
            if isinstance(link, h5py.HardLink):
                describe(node[key], f"{name}/{key!r}")
            else:
                found.append((name, key, link.path, getattr(link, "filename", None)))

    with h5py.File(path) as file, open(path, "rb") as raw:
        found.append(raw.read(file.userblock_size))
        describe(file["/"], "/")
    return found


def h5diff(first, second):
    if not shutil.which("h5diff"):
        pytest.skip("no h5diff")
    result = subprocess.run(["h5diff", "-c", first, second], capture_output=True, text=True, cwd=first.parent)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
