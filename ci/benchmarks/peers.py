"""How each library stores a Dask array and loads it lazily. Only we and TensorStore wait for the disk."""

from collections.abc import Callable
from typing import NamedTuple

import dask
import dask.array as da
import h5py
import numpy as np
import tensorstore
import zarr
from skerch.hdf5 import DistributedHDF5Tensor

import dask_h5dist as h5d

CHUNK_ROWS = 2  # 1 MiB, which is what we choose for the workloads.


class Peer(NamedTuple):
    store: Callable
    load: Callable
    on_cluster: bool = True


def on_workers(make, rows, block_rows):
    """A workload that the workers make and hold. Its rows repeat with the period of a block."""
    block, delayed = make(block_rows), dask.delayed(make, pure=False)
    blocks = [
        da.from_delayed(delayed(block_rows), block.shape, block.dtype) for _ in range(rows // block_rows)
    ]
    x = da.concatenate(blocks).persist()
    x.max().compute()
    return x


def _chunks(x):
    return (CHUNK_ROWS, *x.shape[1:])


def _each_block(write, x):
    def task(block, block_id):
        write(block_id[0], block)
        return np.zeros((1,) * block.ndim)

    x.map_blocks(task, chunks=(1,) * x.ndim, meta=np.zeros((0,) * x.ndim)).compute()


def _h5py_store(x, path):
    x.to_hdf5(path, "/data", chunks=_chunks(x), compression="gzip", compression_opts=4, shuffle=True)


def _h5py_load(path, like):
    return da.from_array(h5py.File(path)["data"], chunks=like.chunks, name=False)


def _skerch_store(x, path):
    path.mkdir()
    _, parts, _ = DistributedHDF5Tensor.create(str(path / "x_{}.h5"), x.shape, x.chunksize[0], x.dtype)

    def write(index, block):
        data, flags, file = DistributedHDF5Tensor.load(parts[index])
        data[:], flags[:] = block, "OK"
        file.close()

    _each_block(write, x)


def _skerch_load(path, like):
    parts = sorted(str(part) for part in path.glob("x_*-*.h5"))

    def read(block_id):
        data, _, file = DistributedHDF5Tensor.load(parts[block_id[0]], "r")
        with file:
            return data[:]

    return da.map_blocks(read, chunks=like.chunks, meta=np.empty((0,) * like.ndim, like.dtype))


def _zarr_blosc_store(x, path):
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    target = zarr.create_array(path, shape=x.shape, dtype=x.dtype, chunks=_chunks(x), compressors=codec)
    da.store(x, target, lock=False)


def _zarr_load(path, like):
    return da.from_zarr(str(path), chunks=like.chunks)


def _with_zarrs():
    return zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def _zarrs_store(x, path):
    with _with_zarrs():
        _zarr_blosc_store(x, path)


def _zarrs_load(path, like):
    with _with_zarrs():
        source = zarr.open_array(path, mode="r")
    assert type(source.async_array.codec_pipeline).__module__.startswith("zarrs")
    return da.from_zarr(source, chunks=like.chunks)


def _tensorstore_spec(path):
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}


def _tensorstore_store(x, path):
    blosc = {"name": "blosc", "configuration": {"cname": "lz4", "shuffle": "shuffle"}}
    metadata = {"codecs": [{"name": "bytes"}, blosc]}
    layout = tensorstore.ChunkLayout(chunk_shape=_chunks(x))
    spec, rows = _tensorstore_spec(path) | {"metadata": metadata}, x.chunksize[0]
    target = tensorstore.open(spec, create=True, shape=x.shape, dtype=x.dtype, chunk_layout=layout).result()
    _each_block(lambda n, block: target[n * rows : n * rows + len(block)].write(block).result(), x)


def _tensorstore_load(path, like):
    source, rows = tensorstore.open(_tensorstore_spec(path)).result(), like.chunksize[0]

    def read(block_id):
        return source[block_id[0] * rows : (block_id[0] + 1) * rows].read().result()

    return da.map_blocks(read, chunks=like.chunks, meta=np.empty((0,) * like.ndim, like.dtype))


def _ours(compression):
    return Peer(
        lambda x, path: h5d.store(x, path, compression=compression), lambda path, like: h5d.load(path)
    )


PEERS = {
    "h5dist gzip": _ours("gzip"),
    "h5dist zstd": _ours("zstd"),
    # Its handles cannot be pickled.
    "Dask + h5py": Peer(_h5py_store, _h5py_load, on_cluster=False),
    "skerch": Peer(_skerch_store, _skerch_load),
    "Zarr defaults": Peer(lambda x, path: x.to_zarr(str(path)), _zarr_load),
    "Zarr Blosc-LZ4": Peer(_zarr_blosc_store, _zarr_load),
    "zarrs Blosc-LZ4": Peer(_zarrs_store, _zarrs_load),
    "TensorStore Blosc-LZ4": Peer(_tensorstore_store, _tensorstore_load),
}
