"""A reader that follows docs/format.md and shares no code with the package. Change the page first."""

import io
import json
import struct
import zlib
from itertools import pairwise, product

import h5py
import numpy as np

FILTERS = {
    1: lambda data, _: zlib.decompress(data),
    2: lambda data, values: np.frombuffer(data, "u1").reshape(values[0], -1).T.tobytes(),
    3: lambda data, _: data[:-4],
}


def record(raw):
    version, crc, text = raw.split(b" ", 2)
    assert int(version) <= 2 and int(crc, 16) == zlib.crc32(text) and not json.loads(text).get("requires")
    return json.loads(text)


def dtype_of(spec):
    if isinstance(spec, str) or "ragged" in spec:
        return np.dtype(object if spec in ("str", "bytes") or isinstance(spec, dict) else spec)
    if "fields" not in spec:
        return np.dtype((dtype_of(spec["base"]), tuple(spec.get("shape", ()))))
    names, formats, offsets = zip(*((n, dtype_of(kind), at) for n, kind, at in spec["fields"]), strict=True)
    assert all(kind.base.kind != "U" for kind in formats), "this reader lacks Unicode fields"
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": spec["itemsize"]})


def in_own_unit(found, unit):
    times = found.view(f"m8[{unit}]").astype("m8[us]" if found.dtype.kind == "i" else found.dtype.str.lower())
    return times.view(found.dtype)


class File:
    def __init__(self, path):
        self.data, self.datasets, self.sections = path.read_bytes(), {}, {}
        sections, text, crc, magic = struct.unpack("<QQI8s", self.data[-28:])
        body = self.data[-28 - sections - text : -28]
        if magic != b"H5DINDEX" or zlib.crc32(body) != crc:
            file = self.hdf5()
            self.stamp = record(file.attrs.get("_h5dist") or file["_h5dist"].attrs["stamp"])
            rest = self.data[struct.unpack_from("<Q", self.data, 28)[0] :][:8]
            is_cut = rest and (b"H5DINDEX".startswith(rest) or not any(rest))
            assert not (self.stamp.get("indexed") and is_cut), "the index is damaged"
            return
        index, stream = record(body[sections:]), io.BytesIO(body)
        assert index["size"] + 8 + len(body) + 28 == len(self.data)
        self.stamp, self.datasets = index["stamp"], index["datasets"]
        self.sections = {name: stream.read(size) for name, size in index["sections"].items()}

    def hdf5(self):
        return h5py.File(io.BytesIO(self.data))

    def manifest(self):
        found = record(self.sections.get("manifest") or self.hdf5()["_h5dist"].attrs["manifest"])
        if "groups" in found:
            return found
        schema, grid = found["schema"], {"bounds": found["bounds"], "splits": {}}
        root = {**found, "rows": found["bounds"][-1], "sets": [{**found, **schema, "grid": grid}]}
        return {**found, "groups": {"": root}, "version": found["revision"], "unnamed": {}}

    def flags(self, path):
        if path not in self.datasets:
            return self.hdf5()[path].asstr()[()].tolist()
        words, flags = self.datasets[path]["words"], []
        for stop, word in struct.iter_unpack("<QI", self.sections[f"flags/{path}"]):
            flags += [words[word]] * (stop - len(flags))
        return flags

    def read(self, path, spec):
        entry, dtype = self.datasets.get(path, {}), dtype_of(spec)
        if dtype.kind not in "OUT":
            return self.chunked(path, entry, dtype) if entry else self.hdf5()[path][...].view(dtype)
        raw = self.strings(path, entry) if entry else np.array(self.hdf5()[path][()], object)
        if isinstance(spec, dict):
            return np.frompyfunc(lambda cell: np.frombuffer(cell, dtype_of(spec["ragged"])), 1, 1)(raw)
        return np.array([c if spec == "bytes" else c.decode() for c in raw.flat], dtype).reshape(raw.shape)

    def chunked(self, path, entry, dtype):
        out, chunks = np.empty(entry["shape"], dtype), entry["chunks"]
        origins = product(*(range(0, length, size) for length, size in zip(out.shape, chunks, strict=True)))
        table = struct.iter_unpack("<QIII", self.sections[f"chunks/{path}"])
        for origin, (offset, size, mask, crc) in zip(origins, table, strict=True):
            data = self.data[offset : offset + size]
            assert zlib.crc32(data) == crc, "a chunk is damaged"
            for place, (number, values) in reversed(list(enumerate(entry["filters"]))):
                data = data if mask >> place & 1 else FILTERS[number](data, values)
            box = out[tuple(map(slice, origin, np.add(origin, chunks)))]
            box[...] = np.frombuffer(data, dtype).reshape(chunks)[tuple(map(slice, box.shape))]
        return out

    def strings(self, path, entry):
        if "text_width" in entry:
            return self.chunked(path, entry, np.dtype(f"S{entry['text_width']}"))
        out, crcs = np.full(entry["shape"], b"", object), self.read(f"_h5dist/crc32/{path}", "<u4")
        for cell in range(out.size):
            length, collection, wanted = struct.unpack_from("<IQI", self.data, entry["strings"] + 16 * cell)
            at, number = collection + 16, None
            while length and number not in (wanted, 0):
                number, size = struct.unpack_from("<H6xQ", self.data, at)
                out.flat[cell], at = self.data[at + 16 : at + 16 + size], at + 16 + (size + 7) // 8 * 8
        assert [zlib.crc32(b"\0".join(row)) for row in out.reshape(len(crcs), -1)] == crcs.tolist()
        return out


class Store:
    def __init__(self, master, version=None):
        self.folder, self.master = master.parent, File(master)
        self.manifest = newest = self.master.manifest()
        version = newest.get("version_tags", {}).get(version, version)
        if version not in (None, newest["version"]):
            assert version in [entry["version"] for entry in newest["history"]], "the version has been freed"
            self.master = File(self.folder / f".{newest['template'].replace('{}', version)}.master")
            self.manifest = self.master.manifest()
            assert self.manifest["version"] == version

    def partition(self, tag, usual):
        hidden = f".{self.manifest['template'].replace('{}', tag.replace(':', '-'))}.part"
        for name in (self.manifest["unnamed"].get(tag, usual), usual, hidden) * 2:
            if (self.folder / name).exists() and (file := File(self.folder / name)).stamp["tag"] == tag:
                return file
        raise AssertionError(f"{usual} is {'lost' if self.manifest['sealed'] else 'unwritten'}")

    def read(self, name, path=""):
        """A variable, a static variable or the IDs of a group."""
        group = self.manifest["groups"][path]
        schema, own = group["schema"], next((s for s in group["sets"] if name in s["variables"]), None)
        variable = {schema["dim"]: schema["ids"], **schema["variables"], **schema["statics"]}[name]
        if own is None or self.manifest["merged"]:
            found = self.master.read(f"{path}/{name}".lstrip("/"), variable["dtype"])
            return in_own_unit(found, variable["time_unit"]) if "time_unit" in variable else found
        shape, dims, at = list(variable["shape"]), list(variable["dims"]), variable.get("axis", 0)
        if name in schema["variables"]:
            shape[at:at], dims[at:at] = [group["rows"]], [schema["dim"]]
        out = np.empty(shape, dtype_of(variable["dtype"]))
        cuts = {own["dim"]: own["grid"]["bounds"], **own["grid"]["splits"]}
        boxes = product(*map(pairwise, cuts.values()))
        for spans, tag, usual in zip(boxes, own["tags"], own["files"], strict=True):
            file, box = self.partition(tag, usual), dict(zip(cuts, spans, strict=True))
            assert "initialized" not in file.flags(own["flags"]), f"{usual} is unwritten"
            out[tuple(slice(*box.get(dim, [None])) for dim in dims)] = file.read(name, variable["dtype"])
        return out
