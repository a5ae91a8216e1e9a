"""HDF5's byte shuffle: byte k of every item goes to plane k. Bytes past the last item do not move."""

from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.buffers import Bytes

# Up to here one strided copy per plane beats a transposing copy.
_FEW_PLANES = 16


def _transpose(data: Bytes, itemsize: int, out: Bytes, *, to_planes: bool) -> Bytes:
    size = len(data)
    whole = size - size % itemsize
    if len(out) != size:
        out = out[:size]
    out[whole:] = data[whole:]
    if kernel.in_use:
        kernel.compiled.transpose(data, itemsize, out, to_planes)
        return out
    items, planes = (data, out) if to_planes else (out, data)
    items, planes = items[:whole].reshape(-1, itemsize).T, planes[:whole].reshape(itemsize, -1)
    source, target = (items, planes) if to_planes else (planes, items)
    if itemsize <= _FEW_PLANES:
        for plane in range(itemsize):
            target[plane] = source[plane]
    else:
        target[...] = source
    return out


def shuffle_bytes(data: Bytes, itemsize: int, out: Bytes) -> Bytes:
    return _transpose(data, itemsize, out, to_planes=True)


def unshuffle_bytes(data: Bytes, itemsize: int, out: Bytes) -> Bytes:
    return _transpose(data, itemsize, out, to_planes=False)
