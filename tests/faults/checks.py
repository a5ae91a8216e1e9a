"""What a store shows to us and to plain h5py, and what may lie in its folder."""

import posixpath

import h5py

import dask_h5dist as h5d
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.versions import at_version
from tests.faults.steps import names_in


def contents(path, version=None):
    """Every variable as a list by its path, and every attribute of the root by `@` and its name."""
    s = h5d.Store(path, version)
    names = [*s.variables]
    for group in s.groups:
        names += [posixpath.join(group, name) for name in h5d.Store(path, version, group=group).variables]
    values = {name: h5d.read(path, name, version=version, unwritten="allow").tolist() for name in names}
    return values | {f"@{key}": value for key, value in s.attrs.items()}


def plain_contents(master):
    """As `contents`, by h5py alone."""
    with h5py.File(master) as file:
        found = {f"@{key}": value for key, value in file.attrs.items() if not key.startswith("_")}

        def note(name, item):
            is_ours = name.startswith("_h5dist") or posixpath.basename(name) in ("flags", "sample")
            if isinstance(item, h5py.Dataset) and not is_ours and not item.is_scale:
                found[name] = item[...].tolist()

        file.visititems(note)
    return found


def whole_contents(path):
    """The contents, on which h5py must agree."""
    found = contents(path)
    assert plain_contents(h5d.Store(path).master) == found, "h5py shows something else."
    return found


def leftovers(path):
    """The names in a store's folder that are neither the newest version's, nor hidden files of a kept one."""
    newest = open_master(path)
    template, usual = newest.manifest.template, newest.manifest.usual_names()
    visible, hidden = {newest.path.name, *usual.values()}, set()
    for version in newest.manifest.versions:
        tags = at_version(newest, version).manifest.usual_names().keys() - usual.keys()
        hidden |= {template.version_copy(version), *map(template.hidden, tags)}
    names = set(names_in(newest.path.parent))
    assert names >= visible, "A partition lacks its usual name."
    return sorted(names - visible - hidden)


def assert_tidy(path):
    """Nothing is left over, and `vacuum` frees all but the newest version and the tagged ones."""
    assert not (names := leftovers(path)), names
    s = h5d.Store(path)
    s.vacuum()
    assert all(entry.tags for entry in s.history()[1:])
    assert not (names := leftovers(path)), names
