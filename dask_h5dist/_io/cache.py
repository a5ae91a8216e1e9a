"""What a process keeps of files, so that the blocks of one large file do not each fetch or parse it again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from dask_h5dist._io.system import at_fork

_CACHE_BYTES = 64 << 20


class Cache:
    """An LRU cache of a bounded size. It must hold no handles. A forked child starts with it empty."""

    def __init__(self) -> None:
        self.reset()
        at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._nbytes = 0

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        with self._lock:
            self._nbytes += nbytes - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = (value, nbytes)
            while self._nbytes > _CACHE_BYTES and len(self._entries) > 1:
                self._nbytes -= self._entries.popitem(last=False)[1][1]


parsed = Cache()  # Indexes and tables of chunks, under keys that change with the file.
