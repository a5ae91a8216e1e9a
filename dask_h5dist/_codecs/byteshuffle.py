"""HDF5's byte shuffle: byte k of every item goes to plane k. Bytes past the last item do not move."""

from dask_h5dist._codecs.buffers import Bytes

try:
    import zlib_into
except ImportError:  # It has wheels for x86-64 Linux only.
    zlib_into = None

# Up to here one strided copy per plane beats a transposing copy.
_FEW_PLANES = 16


def _transpose(data: Bytes, itemsize: int, out: Bytes, *, to_planes: bool) -> Bytes:
    size = len(data)
    whole = size - size % itemsize
    if len(out) != size:
        out = out[:size]
    if zlib_into and itemsize in (2, 4, 8) and whole == size:
        (zlib_into.shuffle if to_planes else zlib_into.unshuffle)(data, out, itemsize)
        return out
    items, planes = (data, out) if to_planes else (out, data)
    items, planes = items[:whole].reshape(-1, itemsize).T, planes[:whole].reshape(itemsize, -1)
    source, target = (items, planes) if to_planes else (planes, items)
    if itemsize <= _FEW_PLANES:
        for plane in range(itemsize):
            target[plane] = source[plane]
    else:
        target[...] = source
    out[whole:] = data[whole:]
    return out


def shuffle_bytes(data: Bytes, itemsize: int, out: Bytes) -> Bytes:
    return _transpose(data, itemsize, out, to_planes=True)


def unshuffle_bytes(data: Bytes, itemsize: int, out: Bytes) -> Bytes:
    return _transpose(data, itemsize, out, to_planes=False)
