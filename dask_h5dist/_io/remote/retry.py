"""The one policy for requests that fail: what may pass by itself is tried again, a few times."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from dask_h5dist.errors import ArgumentError, RemoteError

_T = TypeVar("_T")

TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# One call may read from a web server and write to S3, so each lets the other's options pass.
_OPTIONS = ["retries", "timeout", "headers", "endpoint_url", "key", "secret", "token", "anon", "profile"]
_OPTIONS += ["requester_pays", "client_kwargs", "config_kwargs"]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # Seconds.
_jitter = random.SystemRandom()


class TransientError(Exception):
    """A failure that another try may not meet. Its text is shown to the user, so it must hold no secret."""

    def __init__(self, problem: str, pause: str | None = None) -> None:
        super().__init__(problem)
        self.pause = float(pause) if pause and pause.isdecimal() else 0.0  # What the server has asked for.


@dataclass(frozen=True, slots=True)
class Retries:
    count: int = 6
    timeout: float = 30.0  # Seconds of silence on a connection.

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        if unknown := [name for name in options if name not in _OPTIONS and not name.startswith("_")]:
            raise ArgumentError(f"storage_options has {unknown}; expected some of {_OPTIONS}.")
        default = cls()
        count, timeout = options.get("retries", default.count), options.get("timeout", default.timeout)
        if not (isinstance(count, int) and count >= 0 and isinstance(timeout, int | float) and timeout > 0):
            raise ArgumentError(
                "In storage_options, retries must be a count, and timeout a number of seconds."
            )
        return cls(count, timeout)

    def run(self, request: Callable[[], _T], what: str) -> _T:
        """`what` is a phrase such as "read s3://bucket/key"."""
        attempt = 0
        while True:
            try:
                return request()
            except TransientError as error:
                if attempt >= self.count:
                    raise RemoteError(
                        f"Cannot {what}: {error}, in {attempt + 1} tries. Check the network and the server, "
                        "and try again."
                    ) from None
                pause = _FIRST_PAUSE * 2**attempt * _jitter.uniform(0.5, 1)
                time.sleep(min(max(pause, error.pause), _LONGEST_PAUSE))
            attempt += 1
