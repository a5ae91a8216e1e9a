"""S3's limits on an upload in parts, and cutting a file to fit them."""

from collections.abc import Callable

from dask_h5dist._io.base import Storage, Upload
from dask_h5dist._io.visit import side_by_side

MAX_PARTS = 10_000
MIN_PART_BYTES = 5 << 20  # Of every part but the last.
PART_BYTES = 32 << 20
SINGLE_PUT_BYTES = 2 * PART_BYTES
_PARTS_AT_ONCE = 4


def upload_in_parts(
    backend: Storage,
    upload: Upload,
    size: int,
    read: Callable[[int, int], bytes],
    numbers: range = range(1, MAX_PARTS + 1),
) -> dict[int, str]:
    """Upload `size` bytes, which `read(offset, size)` gives, in even parts. Return their tags by number."""
    count = min(len(numbers), max(1, size // PART_BYTES))
    edges = [size * place // count for place in range(count + 1)]

    def send(place: int) -> str:
        return backend.upload_part(
            upload, numbers[place], read(edges[place], edges[place + 1] - edges[place])
        )

    return dict(zip(numbers, side_by_side(send, range(count), _PARTS_AT_ONCE), strict=False))
