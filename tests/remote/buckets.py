"""The bucket of `ci/s3`, as botocore itself sees it."""

import functools

import botocore.session

from dask_h5dist._model.urls import with_options

NAME, KEY, SECRET = "test", "dummy-key", "dummy-secret"


def options_for(endpoint):
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}


@functools.cache
def client_for(endpoint):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=endpoint, **keys)


class Bucket:
    def __init__(self, endpoint, folder):
        self.endpoint, self.folder, self.options = endpoint, folder, options_for(endpoint)
        self.client = client_for(endpoint)

    def text(self, name=""):
        return f"s3://{NAME}/{self.folder}/{name}"

    def url(self, name="", through=None):
        """It carries its options. `through` is a proxy."""
        return with_options(self.text(name), options_for(through.url) if through else self.options)

    def _key(self, name):
        return {"Bucket": NAME, "Key": f"{self.folder}/{name}"}

    def names(self, below=""):
        prefix = f"{self.folder}/{below}/" if below else f"{self.folder}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=NAME, Prefix=prefix)
        return sorted(each["Key"][len(prefix) :] for page in pages for each in page.get("Contents", ()))

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket=NAME, Prefix=f"{self.folder}/").get("Uploads", [])

    def get(self, name):
        return self.client.get_object(**self._key(name))["Body"].read()

    def put(self, name, data):
        self.client.put_object(Body=data, **self._key(name))

    def delete(self, name):
        self.client.delete_object(**self._key(name))

    def upload(self, path):
        """A file or a folder, under its own name."""
        for file in [path] if path.is_file() else path.iterdir():
            self.put(file.relative_to(path.parent).as_posix(), file.read_bytes())

    def download(self, name, target):
        if not (below := self.names(name)):
            target.write_bytes(self.get(name))
        for each in below:
            target.mkdir(exist_ok=True)
            (target / each).write_bytes(self.get(f"{name}/{each}"))
        return target
