"""What has been parsed from files, so that the blocks of one large file do not each parse it again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from dask_h5dist._io.system import at_fork

_CACHE_BYTES = 64 << 20


class _Cache:
    """An LRU cache of objects that say their size in `nbytes`.

    It holds no handles, and its keys change with the file.
    """

    def __init__(self) -> None:
        self.reset()
        at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._nbytes = 0

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value
                self._nbytes += value.nbytes
            while self._nbytes > _CACHE_BYTES and len(self._entries) > 1:
                self._nbytes -= self._entries.popitem(last=False)[1].nbytes


cache = _Cache()
