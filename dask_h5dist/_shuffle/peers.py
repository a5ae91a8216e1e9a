"""Waiting for processes that share nothing with this one but the file system."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dask_h5dist._io import disk, storage
from dask_h5dist.errors import PeerTimeoutError

_LONGEST_PAUSE = 2.0


@dataclass(frozen=True, slots=True)
class Peers:
    """Each peer keeps rewriting a heartbeat file, so that a slow one is not taken for dead."""

    folder: Path
    me: int
    count: int
    timeout: float

    def owner(self, task: int) -> int:
        return task % self.count

    def _heartbeat_path(self, peer: int) -> Path:
        return self.folder / f"{peer}-of-{self.count}.alive"

    def _last_heartbeat(self, peer: int) -> bytes:
        # Contents, not times: clocks differ between machines, and NFS caches what `stat` says.
        with suppress(OSError):
            return storage.read_bytes(self._heartbeat_path(peer))
        return b""

    @contextmanager
    def alive(self) -> Iterator[None]:
        stop = threading.Event()

        def beat() -> None:
            while True:
                with suppress(OSError):  # The folder goes when the job is done.
                    disk.write_bytes(self._heartbeat_path(self.me), os.urandom(8))
                if stop.wait(min(self.timeout / 8, _LONGEST_PAUSE)):
                    return

        thread = threading.Thread(target=beat, name="h5dist-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def wait(self, awaited: Callable[[], Collection[int]]) -> None:
        """Return once `awaited` names no peer."""
        heard: dict[int, tuple[bytes, float]] = {}
        pause = 0.01
        while late := awaited():
            now = time.monotonic()
            for peer in late:
                beat = self._last_heartbeat(peer)
                if peer not in heard or (beat and beat != heard[peer][0]):
                    heard[peer] = beat, now
            if silent := [str(peer) for peer in sorted(late) if now - heard[peer][1] > self.timeout]:
                raise PeerTimeoutError(
                    f"Timed out after {self.timeout:g} s without a sign of worker {', '.join(silent)} "
                    f"of {self.count}: it has died, has not started, or was given other arguments. "
                    "Start all the workers again; finished work is kept."
                )
            time.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_PAUSE, self.timeout / 4)
