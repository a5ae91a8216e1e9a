"""Runs to test with: EXtra-data's mocks filled with distinctive values, and files with any index."""

import zlib

import h5py
import numpy as np
from extra_data.tests.mockdata.detectors import AGIPDModule

CAMERA, FRAMES = "A/B/CAM:out", "INSTRUMENT/A/B/CAM:out/data/frames"
XGM = "SA1_XTD2_XGM/DOOCS/MAIN"


class SmallModule(AGIPDModule):
    image_dims = (2, 8, 4)
    other_keys = (("header/pulseCount", "u8", ()),)


def fill(folder):
    """Replace the zeros of the mocks, padding included, so that a wrong row shows."""
    for path in folder.glob("*.h5"):
        rng = np.random.default_rng(zlib.crc32(path.name.encode()))

        def visit(name, node, rng=rng):
            is_data = isinstance(node, h5py.Dataset) and not name.startswith(("INDEX", "METADATA"))
            if is_data and node.size and not node.dtype.hasobject:
                values = np.zeros(node.shape, node.dtype)
                for column in [values[field] for field in node.dtype.names or ()] or [values]:
                    column[...] = rng.integers(1, 120, column.shape)
                node[...] = values

        with h5py.File(path, "r+") as file:
            file.visititems(visit)


def write_camera(path, ids, count=None, first=None, *, data=None, flags=None, version="1.0", **options):
    """A file with one key. By default a train has one row, and a row holds its own number."""
    count = np.ones(len(ids), "u8") if count is None else np.array(count, "u8")
    first = count.cumsum() - count if first is None else np.array(first, "u8")
    with h5py.File(path, "w") as file:
        file["INDEX/trainId"] = np.array([*ids, 0, 0], "u8")
        file[f"INDEX/{CAMERA}/data/first"], file[f"INDEX/{CAMERA}/data/count"] = first, count
        listed = [f"INSTRUMENT/{CAMERA}/data".encode(), b""]
        if version == "0.5":
            file["METADATA/dataSourceId"] = listed
        else:
            clock = [b"Karabo_TimerServer"] if version == "1.1" else []
            file["METADATA/dataSources/dataSourceId"] = clock + listed
            file["METADATA/dataFormatVersion"] = [version.encode()]
            file["INDEX/flag"] = np.array([1] * len(ids) if flags is None else flags, "i4")
        file.create_dataset(FRAMES, data=np.arange(20) if data is None else data, **options)
    return path
