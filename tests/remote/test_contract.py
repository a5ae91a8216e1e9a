import pytest

from dask_h5dist._io import storage
from dask_h5dist._io.remote import s3
from tests.storage.contract import StorageContract, get, put

pytestmark = pytest.mark.timeout(900)  # The server is slow on a contested key.


class TestS3Storage(StorageContract):
    @pytest.fixture
    def root(self, bucket):
        return bucket.url()

    @pytest.fixture
    def backend(self, root):
        return storage.backend_of(root)

    def test_a_large_file_is_uploaded_in_parts_on_the_same_conditions(
        self, backend, root, bucket, monkeypatch
    ):
        monkeypatch.setattr(s3, "SINGLE_PUT_BYTES", 10)
        monkeypatch.setattr("dask_h5dist._io.uploads.PART_BYTES", 5 << 20)
        data = bytes(range(251)) * 45_000
        put(backend, root / "a", data, lambda: True)
        with pytest.raises(FileExistsError), backend.create(root / "a") as writer:
            writer.write([b"more than ten bytes"], 0)
        assert get(backend, root / "a") == bucket.get("a") == data
        assert not bucket.uploads()

    def test_an_empty_file(self, backend, root):
        put(backend, root / "a", b"")
        assert get(backend, root / "a") == b""
