"""The back end for web servers. It reads files, and cannot list folders."""

import errno
import glob
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from dask_h5dist._io.remote.base import RemoteStorage, url_of
from dask_h5dist._io.remote.ranges import (
    Answer,
    RangeIgnoredError,
    Request,
    receive,
    replaced_error,
    version_in,
)
from dask_h5dist._io.remote.retry import TRANSIENT_STATUSES, Retries, TransientError
from dask_h5dist._io.visit import MAX_REQUESTS
from dask_h5dist._model.urls import Remote, Url
from dask_h5dist.errors import AccessError, ArgumentError, RemoteError

_MAX_REDIRECTS = 10
_SHORT_BODY = 64 << 10  # Reading that much of an unwanted answer is cheaper than a new connection.


def _origin(address: str) -> tuple[str, str]:
    return urlsplit(address)[:2]


def _release(response: urllib3.BaseHTTPResponse) -> None:
    if response.length_remaining is not None and response.length_remaining <= _SHORT_BODY:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()


class WebStorage(RemoteStorage):
    def __init__(self, remote: Remote) -> None:
        super().__init__(remote)
        options = remote.options
        self._retries = Retries.of(options)
        login = urllib3.make_headers(basic_auth=options.get("_login"))
        self._credentials = {**login, **options.get("headers", {})}
        if not all(isinstance(text, str) and text.isprintable() for text in self._credentials.values()):
            raise ArgumentError("In storage_options, each header must be one line of text, without its end.")
        self._pools: dict[tuple[str, str], urllib3.PoolManager] = {}

    def _pool(self, address: str) -> urllib3.PoolManager:
        scheme, host = origin = _origin(address)
        if origin not in self._pools:
            proxy = None if proxy_bypass(host) else getproxies().get(scheme)
            make = partial(urllib3.ProxyManager, proxy) if proxy else urllib3.PoolManager
            self._pools[origin] = make(maxsize=MAX_REQUESTS, timeout=self._retries.timeout, retries=False)
        return self._pools[origin]

    def _address(self, url: Url) -> str:
        spelling, query = (self._remote.options.get(key, "") for key in ("_spelling", "_query"))
        path = spelling if unquote(spelling) == f"/{url.key}" else quote(f"/{url.key}", "/:@!$&'()*+,;=")
        return f"{self._remote.root}{path}{'?' if query else ''}{query}"

    def _send(self, url: Url, headers: dict[str, str], method: str = "GET") -> urllib3.BaseHTTPResponse:
        """Follow redirects. Only the server that the user has named gets the user's headers."""
        address = self._address(url)
        for _ in range(_MAX_REDIRECTS):
            own = self._credentials if _origin(address) == _origin(self._remote.root) else {}
            response = self._pool(address).request(
                method, address, headers={**own, **headers}, redirect=False, preload_content=False
            )
            if not (location := response.get_redirect_location()):
                return response
            _release(response)
            address = urljoin(address, location)
            if urlsplit(address).scheme not in ("https", urlsplit(url).scheme):
                raise RemoteError(f"{url} redirects to a scheme that is less safe, which is not followed.")
            if urlsplit(address).path.endswith(f"{quote(url.name)}/"):
                raise FileNotFoundError(errno.ENOENT, "It is a folder", url)
        raise RemoteError(f"{url} redirects in a circle; check the URL.")

    def _interpret(self, url: Url, request: Request, response: urllib3.BaseHTTPResponse) -> Answer:
        status, headers = response.status, response.headers
        if status in (200, 206) and headers.get("content-encoding", "identity") == "identity":
            return receive(url, request, headers, partial(response.read, decode_content=False))
        if status == 304 and request.known:
            return Answer(request.known)
        if status in TRANSIENT_STATUSES:
            raise TransientError(f"the server answers {status}", headers.get("retry-after"))
        if status in (401, 403):
            raise AccessError(
                f"Access to {url} is refused ({status}). Check the URL, which may have expired, or give "
                "credentials as storage_options={'headers': {...}}."
            )
        if request.pinned and status in (404, 410, 412, 416):
            raise replaced_error(url)
        if status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, "The server has no such file", url)
        if status == 416 and request.start == 0:  # Only an empty file lacks the first byte.
            return Answer(version_in(headers, 0))
        kind = RangeIgnoredError if status in (200, 206, 400, 416, 501) else RemoteError
        raise kind(f"The server of {url} cannot give a range of its bytes (status {status}); download it.")

    def _try(self, url: Url, request: Request) -> Answer:
        headers = {"Range": request.range_header, "Accept-Encoding": "identity"}
        if request.pinned and request.pinned.etag:
            headers["If-Match"] = request.pinned.etag
        if request.known and request.known.etag:
            headers["If-None-Match"] = request.known.etag
        try:
            response = self._send(url, headers)
            try:
                return self._interpret(url, request, response)
            finally:
                _release(response)
        except urllib3.exceptions.HTTPError as error:
            # Its text may hold the query, and with that a signature.
            problem = f"{type(error).__name__}: {error}".partition("?")[0]
            if isinstance(error, urllib3.exceptions.LocationValueError):
                raise ArgumentError(f"{url} is not a valid URL.") from None
            raise TransientError(problem) from None

    def _get(self, url: Url, request: Request) -> Answer:
        return self._retries.run(partial(self._try, url, request), f"read {url}")

    def _list(self, url: Url) -> dict[str, bool]:
        return {}

    def _listed_kind(self, url: Url) -> None:
        """That no name is listed says nothing."""

    def glob(self, pattern: str) -> Sequence[str]:
        if glob.has_magic(url_of(pattern).key):
            raise ArgumentError(
                f"{pattern} is not there, and a web server takes no glob; give a list of URLs."
            )
        return []

    def modified(self, path: str | Path) -> float:
        try:
            response = self._send(url_of(path), {}, "HEAD")
            _release(response)
            return parsedate_to_datetime(response.headers.get("last-modified", "")).timestamp()
        except (urllib3.exceptions.HTTPError, ValueError):
            return super().modified(path)
