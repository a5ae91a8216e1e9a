"""What goes wrong on a network, and where credentials may go."""

import dataclasses
import os
import time
import traceback
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import dask_h5dist as h5d
from dask_h5dist._cli import main
from tests.remote.buckets import SECRET, options_for
from tests.remote.servers import Reply, Server, s3_error
from tests.support import assert_same

VALUES = np.random.default_rng(0).random((40, 4000))


def cut_short(usual):
    reply = usual()
    return dataclasses.replace(reply, cut_at=len(reply.body) // 2) if reply.body else None


PASSING = {
    "500": lambda usual: s3_error(500, "InternalError"),
    "throttled": lambda usual: s3_error(503, "SlowDown"),
    "429": lambda usual: Reply(429),
    "dropped": lambda usual: None,
    "cut": cut_short,
    "silent": lambda usual: time.sleep(0.7),
}


def is_for_partition(call):
    return "run_0" in call.path


@pytest.fixture(params=["web", "s3"])
def served(request, tmp_path):
    """A server with a store, its URL, and its options."""
    h5d.store(VALUES, tmp_path / "run", partition_size=20)
    if request.param == "web":
        web = request.getfixturevalue("web")
        return web, f"{web.url}/run", {}
    bucket, proxy = request.getfixturevalue("bucket"), request.getfixturevalue("proxy")
    bucket.upload(tmp_path / "run")
    return proxy, bucket.text("run"), options_for(proxy.url)


@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_is_tried_again_and_then_is_not_damage(served, fault):
    server, url, options = served
    options |= {"timeout": 0.5} if fault == "silent" else {}
    left = server.spoil(PASSING[fault], 2, is_for_partition)
    assert_same(h5d.read(url, storage_options=options), VALUES)
    assert not left
    server.spoil(PASSING[fault], 1000, is_for_partition)
    s = h5d.Store(url, storage_options={**options, "retries": 1})
    for call in (lambda: h5d.read(s.path, unwritten="allow"), s.verify):
        with pytest.raises(h5d.RemoteError, match="in 2 tries") as caught:
            call()
        assert not isinstance(caught.value, h5d.DamagedError)


def test_a_refusal_is_neither_absence_nor_damage(served):
    server, url, options = served
    for when in (is_for_partition, lambda call: True):
        server.spoil(lambda usual: s3_error(403, "AccessDenied"), 1000, when)
        with pytest.raises(h5d.AccessError, match="is refused"):
            h5d.read(url, storage_options=options, unwritten="allow")


def test_reading_takes_no_right_to_list(served):
    server, url, options = served

    def without_listing(call, usual):
        reply = usual()
        return s3_error(403, "AccessDenied") if reply.status == 404 or "list-type" in call.path else reply

    server.fault = without_listing
    assert_same(h5d.read(url, storage_options=options), VALUES)


def test_a_server_that_ignores_ranges(tmp_path, web):
    h5d.merge(h5d.store(VALUES, tmp_path / "run").path, tmp_path / "a.h5")
    web.fault = lambda call, usual: (call.headers.pop("Range"), usual())[1]
    with pytest.raises(h5d.RemoteError, match="ignores the header Range"):
        h5d.read(f"{web.url}/a.h5")
    web.fault = lambda call, usual: Reply(400) if "=-" in call.headers["Range"] else usual()
    assert_same(h5d.read(f"{web.url}/a.h5"), VALUES)


@pytest.mark.parametrize("dropped", [[], ["ETag"]])
def test_a_file_that_changes_between_requests_is_not_mixed(tmp_path, web, dropped):
    """Even if the server ignores If-Match."""

    def write(values):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["data"] = values

    def unconditional(call, usual):
        call.headers.pop("If-Match", None)
        reply = usual()
        return dataclasses.replace(
            reply, headers={k: v for k, v in reply.headers.items() if k not in dropped}
        )

    write(VALUES)
    os.utime(tmp_path / "a.h5", (0, 0))
    web.fault = unconditional
    array = h5d.load(f"{web.url}/a.h5")
    write(-VALUES)
    with pytest.raises(h5d.StaleError):
        array.compute()


def test_expired_credentials_are_looked_up_again(tmp_path, bucket, proxy, monkeypatch):
    h5d.store(VALUES, bucket.url("run"))
    file = tmp_path / "credentials"
    file.write_text("[default]\naws_access_key_id = old-dummy\naws_secret_access_key = dummy\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    options = {"endpoint_url": proxy.url, "retries": 2}
    proxy.fault = lambda call, usual: (
        s3_error(400, "ExpiredToken") if "old-dummy" in call.headers["Authorization"] else usual()
    )
    with pytest.raises(h5d.RemoteError, match="expired"):
        h5d.read(bucket.text("run"), storage_options=options)
    file.write_text(
        f"[default]\naws_access_key_id = {bucket.options['key']}\naws_secret_access_key = {SECRET}\n"
    )
    assert_same(h5d.read(bucket.text("run"), storage_options=options), VALUES)


def test_credentials_stay_with_their_server(tmp_path, web):
    h5d.store(VALUES, tmp_path / "run")
    with Server(tmp_path) as front:
        front.fault = lambda call, usual: Reply(302, {"Location": web.url + call.path.partition("?")[0]})
        url = front.url.replace("//", "//me:hush1@") + "/run?signature=hush2"
        array = h5d.load(url, storage_options={"headers": {"X-Token": "hush3"}})
        assert_same(array.compute(), VALUES)
        assert all({"authorization", "X-Token"} <= call.headers.keys() for call in front.calls)
        assert web.calls and not any({"authorization", "X-Token"} & call.headers.keys() for call in web.calls)
        printed = [
            CliRunner().invoke(main, [command, url]).output for command in ("status", "verify", "info")
        ]
        s = h5d.Store(url, storage_options={"retries": 0})
        front.fault = lambda call, usual: None
        with pytest.raises(h5d.RemoteError) as caught:
            len(s)
    shown = [repr(array.dask), repr(s.path), repr(s.path.remote), *traceback.format_exception(caught.value)]
    assert "hush" not in "".join(shown + printed) and "all sound" in printed[1]


def test_s3_follows_no_redirect_and_shows_no_secret(bucket, proxy, web):
    options = options_for(proxy.url)
    s = h5d.store(VALUES, bucket.text("run"), storage_options=options)
    s.update_attrs({"origin": s.path})
    h5d.merge(s.path, bucket.text("a.h5"), storage_options=options)
    shown = [
        repr(s),
        s._repr_html_(),
        repr(s.partitions),
        repr(s[:].dask),
        *map(repr, map(bucket.get, bucket.names())),
    ]
    for reply in (Reply(307, {"Location": web.url}), s3_error(403, "SignatureDoesNotMatch", SECRET)):
        proxy.fault = lambda call, usual, reply=reply: reply
        with pytest.raises(h5d.RemoteError) as caught:
            h5d.read(s.path)
        shown += traceback.format_exception(caught.value)
    assert not web.calls and SECRET not in "".join(shown)


def test_options_that_cannot_be_used(web):
    with pytest.raises(h5d.ArgumentError, match=r"\['secert'\]") as caught:
        h5d.load("s3://test/a.h5", storage_options={**options_for(web.url), "secert": "hush"})
    assert "hush" not in str(caught.value)
    with pytest.raises(h5d.ArgumentError, match="is a str"):
        h5d.load(f"{web.url}/a.h5", storage_options="hush")
    with pytest.raises(h5d.ArgumentError, match="one line"):
        h5d.load(f"{web.url}/a.h5", storage_options={"headers": {"X-Token": "hush\n"}})
    for path, problem in ((Path("s3://test/run"), "lost a slash"), ("s3://test/a//b", "two slashes")):
        with pytest.raises(h5d.ArgumentError, match=problem):
            h5d.store(VALUES, path, storage_options=options_for(web.url))
    for call in (lambda url: h5d.shuffle("in", url), h5d.objects.load, h5d.xfel.open_run):
        with pytest.raises(h5d.ArgumentError, match="is a URL"):
            call(f"{web.url}/a.h5")
    assert not web.calls
