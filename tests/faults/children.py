"""What the tests have a child process do."""

import os
import re
import resource
import signal
from unittest import mock

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist._hdf5.writer import NewFile
from tests.faults.steps import at_step, before_steps, before_steps_and_calls, die

_RANDOM = re.compile("[0-9a-f]{8}-[0-9]+-[0-9a-f]+|[0-9a-f]{16}")


def _state_of(folder):
    """The files and their sizes, without the random parts of their names."""
    return sorted(
        (_RANDOM.sub("", str(p)), p.stat().st_size if p.is_file() else -1) for p in folder.rglob("*")
    )


def distinct_steps(protocol, folder):
    """Make the call. Return the steps and storage calls before which the folder is not as at the last."""
    states = []
    with before_steps_and_calls(lambda *_: states.append(_state_of(folder))):
        protocol.call(folder)
    return [step for step, state in enumerate(states) if not step or state != states[step - 1]]


def killed_at(step, protocol, folder):
    with at_step(step, die, before=before_steps_and_calls):
        protocol.call(folder)


def killed_before(name, ending, protocol, folder):
    """Die before the first step of this name whose last argument has this ending."""
    with before_steps(lambda step, args: step == name and str(args[-1]).endswith(ending) and die()):
        protocol.call(folder)


def with_size_limit(limit, protocol, folder):
    """The error of a call that may write no file beyond `limit` bytes."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        protocol.call(folder)
    except h5d.H5DistError as error:
        return error
    return None


def write_column(path, column):
    """Write a column cell by cell; return the rows whose write was accepted."""
    s, accepted = h5d.Store(path), []
    for row in range(len(s)):
        try:
            s[row, column] = column + 1
        except h5d.ConflictError:
            continue
        accepted.append(row)
    return accepted


def write_partitions(path, blocks):
    for index, block in blocks.items():
        h5d.Store(path).write(index, block)


def killed_while_writing(count, protocol, folder):
    """Die halfway through the `count`th partition, after its first chunk."""
    original, files = NewFile.write_chunks, []

    def write_chunks(file, dataset, chunks):
        first = original(file, dataset, chunks[:1])
        if "ALL" not in file.h5.filename and file not in files:
            files.append(file)
        if len(files) == count:
            die()
        return first + original(file, dataset, chunks[1:])

    NewFile.write_chunks = write_chunks
    protocol.call(folder)


def use_without_locks(number, folder):
    """Write, change, merge and read where every open that locks its file fails with this errno."""

    def guarded(original):
        def call(*args, fapl, **options):
            # A Python file object has a driver of its own, which has no locks.
            if fapl.get_driver() == h5py.h5fd.SEC2 and fapl.get_file_locking()[0]:
                raise OSError(number, "unable to lock file")
            return original(*args, fapl=fapl, **options)

        return call

    environment = dict(os.environ)
    with h5py.File(folder / "plain.h5", "w") as file:
        file["x"] = np.arange(4)
    with (
        mock.patch.object(h5py.h5f, "open", guarded(h5py.h5f.open)),
        mock.patch.object(h5py.h5f, "create", guarded(h5py.h5f.create)),
    ):
        with pytest.raises(OSError, match="lock"):
            h5py.File(folder / "plain.h5")
        s = h5d.store(h5d.load(folder / "plain.h5"), folder / "s", partition_size=2, scheduler="sync")
        h5d.store(np.arange(2), s.path, mode="append", scheduler="sync")
        s.write(0, [9, 1])
        h5d.objects.dump({"step": np.arange(2)}, folder / "object.h5")
        h5d.objects.extend(folder / "object.h5", {"step": [2]})
        assert h5d.objects.load(folder / "object.h5")["step"].tolist() == [0, 1, 2]
        values = h5d.read(h5d.merge(s.path, delete_partitions=True, scheduler="sync"))
    assert dict(os.environ) == environment
    return values.tolist()
