"""A server on 127.0.0.1 for a folder, or in front of S3, that counts, delays or spoils requests."""

import http.client
import re
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

HOST = "127.0.0.1"


@dataclass
class Call:
    method: str
    path: str
    headers: dict
    depth: int  # One more than the requests that had been answered, one after the other, before it came.
    size: int = 0  # Of the answer's body.
    is_done: bool = False


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut_at: int | None = None  # Where the connection breaks within the body.


def s3_error(status, code, message=""):
    return Reply(status, body=f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


class Server(ThreadingHTTPServer):
    """`source` is a folder, or the URL of S3.

    `fault(call, usual)` may give the answer: `usual()` does the request, and None drops the connection.
    """

    request_queue_size = 512

    def __init__(self, source, latency=0.0):
        super().__init__((HOST, 0), _Handler)
        self.source, self.latency, self.fault = source, latency, None
        self.url = f"http://{HOST}:{self.server_port}"
        self.calls, self.round_trips = [], 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.socket.close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def take(self):
        """The round trips and the bytes since the last call."""
        counts = self.round_trips, sum(call.size for call in self.calls)
        self.calls, self.round_trips = [], 0
        return counts

    def wait_until_idle(self):
        while not all(call.is_done for call in self.calls):
            time.sleep(0.01)

    def spoil(self, how, times=1, when=lambda call: True):
        """Let `how(usual)` answer the next few requests that pass a test."""
        left = list(range(times))

        def fault(call, usual):
            with suppress(IndexError):
                if when(call) and left.pop() is not None:
                    return how(usual)
            return usual()

        self.fault = fault
        return left


def _serve_file(path, headers):
    if not path.is_file():
        return Reply(404)
    status = path.stat()
    size, etag = status.st_size, f'"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"'
    known = {"ETag": etag, "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
    if headers.get("If-Match", etag) != etag:
        return Reply(412)
    if headers.get("If-None-Match") == etag:
        return Reply(304, known)
    if not (span := re.fullmatch(r"bytes=(\d*)-(\d+)", headers.get("Range", ""))):
        return Reply(200, known, path.read_bytes())
    start, stop = (int(span[1]), int(span[2]) + 1) if span[1] else (max(0, size - int(span[2])), size)
    if start >= (stop := min(stop, size)):
        return Reply(416, known)
    with open(path, "rb") as file:
        file.seek(start)
        return Reply(
            206, {**known, "Content-Range": f"bytes {start}-{stop - 1}/{size}"}, file.read(stop - start)
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *message):
        pass

    def _usual(self, call, body):
        source = self.server.source
        if not isinstance(source, str):
            return _serve_file(source / unquote(urlsplit(call.path).path).lstrip("/"), call.headers)
        with closing(http.client.HTTPConnection(urlsplit(source).netloc)) as connection:
            headers = {name: value for name, value in call.headers.items() if name != "Expect"}
            connection.request(call.method, call.path, body, headers)
            answer = connection.getresponse()
            kept = {name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
            return Reply(answer.status, kept, answer.read())

    def do_GET(self):
        server = self.server
        call = Call(self.command, self.path, dict(self.headers), server.round_trips + 1)
        server.calls.append(call)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(server.latency)
        try:
            is_whole = len(body) == int(self.headers.get("Content-Length", 0))
            fault = server.fault or (lambda call, usual: usual())
            reply = fault(call, lambda: self._usual(call, body)) if is_whole else None
        finally:
            call.is_done = True
        server.round_trips = max(server.round_trips, call.depth)
        self.close_connection = reply is None or reply.cut_at is not None
        if reply is None:
            return
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            call.size = len(reply.body)
            self.wfile.write(reply.body[: reply.cut_at])

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
