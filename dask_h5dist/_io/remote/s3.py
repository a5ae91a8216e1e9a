"""The back end for S3 and the servers that imitate it."""

import base64
import errno
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from isal import isal_zlib

from dask_h5dist._io import visit
from dask_h5dist._io.base import Condition, Upload, Writer, lost_race_error
from dask_h5dist._io.claims import back_off
from dask_h5dist._io.remote.base import RemoteStorage, url_of
from dask_h5dist._io.remote.ranges import Answer, ObjectVersion, Request, receive, replaced_error
from dask_h5dist._io.remote.s3_client import RefusedError, S3Client
from dask_h5dist._io.remote.spool import Spool
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._io.uploads import SINGLE_PUT_BYTES, upload_in_parts
from dask_h5dist._model.urls import Remote, Url, as_path
from dask_h5dist.errors import AccessError, RemoteError, UnsupportedError

_MARK = "h5dist-write"  # Metadata by which a writer knows its own object, after an answer was lost.
_ATTEMPTS = 50
_MAX_COPY_BYTES = 5 << 30


def _precondition(version: Any) -> dict[str, str]:
    return {"IfNoneMatch": "*"} if version is None else {"IfMatch": version.etag}


class S3Storage(RemoteStorage):
    def __init__(self, remote: Remote) -> None:
        super().__init__(remote)
        self._client = S3Client(remote)
        self._probe_lock, self._is_probed = threading.Lock(), False

    def _get(self, url: Url, request: Request) -> Answer:
        def read(response: Any) -> Answer:
            with closing(response["Body"]) as body:
                return receive(url, request, response["ResponseMetadata"]["HTTPHeaders"], body.read)

        conditions = {"IfMatch": request.pinned.etag} if request.pinned else {}
        conditions |= {"IfNoneMatch": request.known.etag} if request.known else {}
        try:
            answer: Answer = self._client.call(
                "read", url, "get_object", read, Key=url.key, Range=request.range_header, **conditions
            )
        except (FileNotFoundError, RefusedError) as error:
            status = error.status if isinstance(error, RefusedError) else 404
            if status == 304 and request.known:
                return Answer(request.known)
            if request.pinned and status in (404, 412, 416):
                raise replaced_error(url) from None
            if status == 416:  # Only an empty object has no first or last byte.
                return Answer(ObjectVersion(self._head(url)["ETag"], "", 0))
            raise
        return answer

    def _head(self, url: Url) -> Any:
        return self._client.call("read", url, "head_object", Key=url.key)

    def _pages(self, url: Url, prefix: str, **params: Any) -> Iterator[dict[str, bool]]:
        """What follows a prefix in the keys, up to the next slash, and whether there is one."""
        while True:
            try:
                page = self._client.call(
                    "list", url, "list_objects_v2", Prefix=prefix, Delimiter="/", **params
                )
            except FileNotFoundError:  # The bucket is not there.
                return
            folders = {each["Prefix"][len(prefix) : -1]: True for each in page.get("CommonPrefixes", ())}
            yield folders | {each["Key"][len(prefix) :]: False for each in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                return
            params["ContinuationToken"] = page["NextContinuationToken"]

    def _list(self, url: Url) -> dict[str, bool]:
        pages = self._pages(url, f"{url.key}/" if url.key else "")
        return {name: is_folder for page in pages for name, is_folder in page.items() if name}

    def _has_members(self, url: Url) -> bool:
        with suppress(AccessError):  # Reading files does not take the right to list.
            return any(self._pages(url, f"{url.key}/", MaxKeys=2))
        return False

    def modified(self, path: str | Path) -> float:
        return float(self._head(url_of(path))["LastModified"].timestamp())

    def _has_mark(self, url: Url, mark: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(
                {key.lower(): own for key, own in self._head(url)["Metadata"].items()}.get(_MARK) == mark
            )
        return False

    def _write(self, url: Url, mark: str, operation: str, **params: Any) -> bool:
        """False if the precondition fails. Ours may have been the write that makes a second try fail."""
        try:
            for attempt in range(_ATTEMPTS):
                try:
                    self._client.call("write", url, operation, Key=url.key, **params)
                except (FileNotFoundError, RefusedError) as error:
                    status = error.status if isinstance(error, RefusedError) else 404
                    if status in (404, 409, 412) and self._has_mark(url, mark):
                        return True
                    if status == 412 or (isinstance(error, FileNotFoundError) and "IfMatch" in params):
                        return False
                    if status != 409:
                        raise
                    # Another write was under way. A PUT may be sent again, but an upload is lost.
                    if "UploadId" in params:
                        break
                    back_off(attempt)
                else:
                    return True
            raise lost_race_error(url)
        finally:
            visit.forget()

    def _put_bytes(self, url: Url, data: bytes, mark: str, precondition: dict[str, str]) -> bool:
        crc = base64.b64encode(isal_zlib.crc32(data).to_bytes(4, "big")).decode()
        return self._write(
            url, mark, "put_object", Body=data, ChecksumCRC32=crc, Metadata={_MARK: mark}, **precondition
        )

    def _probe(self, near: Url) -> None:
        """Some servers accept a condition and ignore it. Two commits would then both succeed."""
        with self._probe_lock:
            if self._is_probed:
                return
            url = url_of(temporary_name(as_path(near / "probe")))

            def is_written(params: dict[str, Any]) -> bool:
                try:
                    self._client.call("write", near, "put_object", Key=url.key, Body=b"probe", **params)
                except RefusedError as error:
                    if error.status not in (400, 409, 412, 501):
                        raise
                    return error.status in (400, 501)
                return True

            self._client.call("write", near, "put_object", Key=url.key, Body=b"probe")
            try:
                ignores = any(
                    visit.side_by_side(is_written, [{"IfNoneMatch": "*"}, {"IfMatch": f'"{0:032}"'}])
                )
            finally:
                self.delete(url)
            if ignores:
                raise UnsupportedError(
                    f"The server of {self._remote.root} ignores or lacks conditional writes (If-Match and "
                    "If-None-Match), so two writers could silently undo each other. Use one that has them, "
                    "or write to a disk and upload the folder."
                )
            self._is_probed = True

    def _swap(self, url: Url, only_if: Condition | None, write: Callable[[dict[str, str]], bool]) -> None:
        """Write on condition that the object is as it was just before `only_if` was found to hold."""
        if only_if is None:
            write({})
            return
        self._probe(url.parent)
        for _ in range(_ATTEMPTS):
            # An earlier look at the object will do: the server refuses the write if that is out of date.
            was_seen = visit.is_remembered((url, "file"))
            with visit.afresh((url, "file")):
                version, holds = self.version(url), only_if()
            if holds and write(_precondition(version)):
                return
            visit.forget()
            if not (holds or was_seen):
                break
        raise lost_race_error(url)

    @contextmanager
    def _sending(self, url: Url, spool: Spool) -> Iterator[Callable[[dict[str, str]], bool]]:
        """Gives a function that makes the spool's bytes the object, on a precondition."""
        if spool.size() <= SINGLE_PUT_BYTES:
            yield partial(self._put_bytes, url, spool.read(0, spool.size()), secrets.token_hex(8))
            return
        upload = self.begin_upload(as_path(url))
        try:
            yield partial(self._complete, upload, upload_in_parts(self, upload, spool.size(), spool.read))
        except BaseException:
            self.abort_upload(upload)
            raise

    @contextmanager
    def put(self, path: Path, only_if: Condition | None = None) -> Iterator[Writer]:
        with Spool(path) as spool:
            yield spool
            with self._sending(url_of(path), spool) as write:
                self._swap(url_of(path), only_if, write)

    @contextmanager
    def create(self, path: Path, only_if: Condition | None = None) -> Iterator[Writer]:
        with Spool(path) as spool:
            yield spool
            with self._sending(url_of(path), spool) as write:
                if only_if and not only_if():
                    raise lost_race_error(path)
                if not write(_precondition(None)):
                    raise FileExistsError(errno.EEXIST, "The object exists", path)

    def delete(self, path: str | Path) -> None:
        with suppress(FileNotFoundError):
            self._client.call("delete", url_of(path), "delete_object", Key=url_of(path).key)
        visit.forget()

    def make_folder(self, folder: Path) -> None:
        self._probe(url_of(folder))

    def make_workspace(self, path: Path) -> None:
        """It is an object, and its files lie beside it: some servers go on listing a folder that is empty."""
        self._put_bytes(url_of(path), b"workspace", "", {})

    def in_workspace(self, path: Path, name: str) -> Path:
        return path.with_name(f"{path.name}.{name}")

    def remove_workspace(self, path: Path) -> None:
        url = url_of(path)
        with suppress(RemoteError):
            files = [url + rest for page in self._pages(url, url.key) for rest in page if rest]
            visit.side_by_side(self.delete, files)
            self.delete(url)  # Last, since it is how the others are found.

    def begin_upload(self, path: Path) -> Upload:
        url, mark = url_of(path), secrets.token_hex(8)
        begun = self._client.call(
            "write", url, "create_multipart_upload", Key=url.key, Metadata={_MARK: mark}
        )
        return Upload(path, begun["UploadId"], mark)

    def _call_on(self, upload: Upload, operation: str, **params: Any) -> Any:
        url = url_of(upload.path)
        return self._client.call("write", url, operation, Key=url.key, UploadId=upload.id, **params)

    def upload_part(self, upload: Upload, number: int, data: bytes) -> str:
        return str(self._call_on(upload, "upload_part", PartNumber=number, Body=data)["ETag"])

    def copy_part(
        self, upload: Upload, number: int, source: str, version: Any, span: tuple[int, int]
    ) -> str | None:
        url = url_of(source)
        if (
            not isinstance(source, Url)
            or url.remote.options != self._remote.options
            or url.remote.client != "s3"
        ):
            return None
        if span[1] - span[0] > _MAX_COPY_BYTES:
            return None
        try:
            copied = self._call_on(
                upload,
                "upload_part_copy",
                PartNumber=number,
                CopySource={"Bucket": url.remote.root.removeprefix("s3://"), "Key": url.key},
                CopySourceRange=f"bytes={span[0]}-{span[1] - 1}",
                CopySourceIfMatch=version.etag,
            )
        except (FileNotFoundError, RefusedError, AccessError):
            return None  # Reading it ourselves either works, or says what is wrong.
        return str(copied["CopyPartResult"]["ETag"])

    def _complete(self, upload: Upload, parts: dict[int, str], precondition: dict[str, str]) -> bool:
        listed = {"Parts": [{"PartNumber": number, "ETag": parts[number]} for number in sorted(parts)]}
        return self._write(
            url_of(upload.path),
            upload.mark,
            "complete_multipart_upload",
            UploadId=upload.id,
            MultipartUpload=listed,
            **precondition,
        )

    def complete_upload(self, upload: Upload, parts: dict[int, str], only_if: Condition | None) -> None:
        self._swap(url_of(upload.path), only_if, partial(self._complete, upload, parts))

    def abort_upload(self, upload: Upload) -> None:
        with suppress(OSError):  # It is called on the way out of another failure.
            self._call_on(upload, "abort_multipart_upload")

    def uploads(self, folder: Path) -> list[Upload]:
        url, found, params = url_of(folder), [], dict[str, Any]()
        # Tidying does not justify another right.
        with suppress(AccessError, RefusedError, FileNotFoundError):
            while True:
                page = self._client.call(
                    "list", url, "list_multipart_uploads", Prefix=f"{url.key}/" if url.key else "", **params
                )
                found += [
                    Upload(as_path(url.at(each["Key"])), each["UploadId"]) for each in page.get("Uploads", ())
                ]
                if not page.get("IsTruncated"):
                    break
                params = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
        return [upload for upload in found if upload.path.parent == folder]
