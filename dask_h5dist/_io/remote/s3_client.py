"""Requests to S3 through botocore, with our retries and our errors."""

import errno
import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import botocore.config
import botocore.exceptions
import botocore.session
import urllib3

from dask_h5dist._io.remote.retry import TRANSIENT_STATUSES, Retries, TransientError
from dask_h5dist._io.visit import MAX_REQUESTS
from dask_h5dist._model.urls import Remote, Url
from dask_h5dist.errors import AccessError, ArgumentError, NotFoundError, RemoteError

_T = TypeVar("_T")

_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "InternalError", "BadDigest"}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken"}
_NETWORK_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.exceptions.CredentialRetrievalError,
    botocore.parsers.ResponseParserError,
    urllib3.exceptions.HTTPError,
)


class RefusedError(RemoteError):
    """S3 has understood a request, and will not do it."""

    status = 0


def _send_body_at_once(params: dict[str, Any], **_: object) -> None:
    """botocore asks first whether the server wants a body, which costs a round trip."""
    params["headers"].pop("Expect", None)


def _refuse_blind_redirect(response: Any, **_: object) -> None:
    """botocore follows a redirect only to a region. If none is named, it asks for one without end."""
    if (
        response
        and response[0].status_code in (301, 302, 307)
        and "x-amz-bucket-region" not in response[0].headers
    ):
        raise RemoteError(
            "The S3 server redirects elsewhere, which is not followed; give that as endpoint_url."
        )


class S3Client:
    """For one bucket, in one process."""

    def __init__(self, remote: Remote) -> None:
        self.bucket, self._options = remote.root.removeprefix("s3://"), remote.options
        self._retries = Retries.of(remote.options)
        self._lock = threading.Lock()
        self._client: Any = None

    def _new_client(self) -> Any:
        options = self._options
        # botocore has no variable for this. That of GDAL lets the command read a public bucket.
        is_anonymous = options.get("anon", os.environ.get("AWS_NO_SIGN_REQUEST", "").upper() == "YES")
        settings = {
            "max_pool_connections": MAX_REQUESTS,
            "connect_timeout": self._retries.timeout,
            "read_timeout": self._retries.timeout,
            "request_checksum_calculation": "when_required",  # We give a CRC-32, which is quicker.
            "response_checksum_validation": "when_required",
            **({"signature_version": botocore.UNSIGNED} if is_anonymous else {}),
            **options.get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1},  # A conditional write must know of every try.
        }
        settings["s3"] = {"payload_signing_enabled": False, **settings.get("s3", {})}
        named = {
            "endpoint_url": options.get("endpoint_url"),
            "aws_access_key_id": options.get("key"),
            "aws_secret_access_key": options.get("secret"),
            "aws_session_token": options.get("token"),
        }
        arguments = {**options.get("client_kwargs", {}), **{k: v for k, v in named.items() if v is not None}}
        session = botocore.session.Session(profile=options.get("profile"))
        try:
            client = session.create_client("s3", config=botocore.config.Config(**settings), **arguments)
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"The storage_options of s3://{self.bucket} cannot be used: {error}"
            ) from None
        client.meta.events.register_last("before-call.s3", _send_body_at_once)
        client.meta.events.register_first("needs-retry.s3", _refuse_blind_redirect)
        return client

    def _current(self) -> Any:
        with self._lock:
            self._client = self._client or self._new_client()
            return self._client

    def _refusal(self, url: Url, what: str, response: Mapping[str, Any]) -> Exception:
        details = response.get("ResponseMetadata", {})
        status, code = details.get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")
        if code in _EXPIRED_CODES:
            self._client = None  # The next one looks for credentials anew.
            return TransientError(f"the credentials have expired or are invalid ({code})")
        if status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            pause = details.get("HTTPHeaders", {}).get("retry-after")
            return TransientError(f"the server answers {status} ({code})", pause)
        if status in (401, 403):
            return AccessError(
                f"Cannot {what}: access is refused ({code}). Check the credentials and their rights. Without "
                "the right to list a bucket, S3 also answers so for an object that is not there."
            )
        if code == "NoSuchBucket":
            return NotFoundError(f"Cannot {what}: there is no bucket {self.bucket!r}; check its name.")
        if status == 404 and code != "NoSuchUpload":
            return FileNotFoundError(errno.ENOENT, "The bucket has no such object", url)
        error = RefusedError(f"Cannot {what}: the server answers {status} ({code}).")
        error.status = status
        return error

    def _try(self, url: Url, what: str, action: Callable[[Any], _T]) -> _T:
        # The errors of botocore are not chained, since a server's message may repeat a key or a token.
        try:
            return action(self._current())
        except botocore.exceptions.ClientError as error:
            raise self._refusal(url, what, error.response) from None
        except _NETWORK_ERRORS as error:
            raise TransientError(f"the connection fails ({type(error).__name__})") from None
        except botocore.exceptions.NoCredentialsError:
            self._client = None
            raise AccessError(
                f"Cannot {what}: no credentials are found. Set AWS's variables or files, give key and secret "
                "in storage_options, or for a public bucket storage_options={'anon': True}."
            ) from None
        except botocore.exceptions.BotoCoreError as error:
            raise ArgumentError(f"Cannot {what}: {error}") from None

    def call(
        self,
        verb: str,
        url: Url,
        operation: str,
        then: Callable[[Any], Any] = lambda answer: answer,
        **params: Any,
    ) -> Any:
        """One operation of S3's, with retries. `then` reads the answer, and may fail as the request may."""
        params = {"Bucket": self.bucket, **params}
        if self._options.get("requester_pays"):
            params["RequestPayer"] = "requester"
        what = f"{verb} {url}"
        return self._retries.run(
            partial(self._try, url, what, lambda client: then(getattr(client, operation)(**params))), what
        )
