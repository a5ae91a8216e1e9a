"""Run a command beside a SeaweedFS on 127.0.0.1, whose S3 endpoint it finds in H5DIST_TEST_S3.

    python ci/seaweed.py WEED COMMAND ...

`ci/s3` installs the program WEED and runs this. The bucket is "test", and the keys are dummies.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import botocore.exceptions
import botocore.session

HOST = "127.0.0.1"
KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}


def wait_until(condition, process, log):
    deadline = time.monotonic() + 120
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"{process.args[1]} did not start:\n{log.read_text()[-2000:]}")
        time.sleep(0.1)


@contextmanager
def running(command, log, is_ready, env=None):
    with (
        open(log, "w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=env) as process,
    ):
        try:
            wait_until(is_ready, process, log)
            yield
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def takes_objects(endpoint):
    if not is_listening(int(endpoint.rpartition(":")[2])):
        return False
    keys = {name.lower(): value for name, value in KEYS.items()}
    client = botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=endpoint, **keys)
    with suppress(botocore.exceptions.ClientError):
        client.create_bucket(Bucket="test")
    with suppress(botocore.exceptions.ClientError):
        client.put_object(Bucket="test", Key="ready", Body=b"yes")
        return True
    return False


@contextmanager
def server(weed, folder):
    """Yields the address of its filer, and the URL of its S3."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    (folder / "data").mkdir()
    command = [weed, "server", f"-dir={folder}/data", f"-ip={HOST}", f"-ip.bind={HOST}", "-filer"]
    command += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"]
    command += ["-volume.max=100", "-volume.preStopSeconds=0", f"-filer.localSocket={folder}/filer.sock"]
    command += ["-s3", "-s3.port.iceberg=0", f"-s3.localSocket={folder}/s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://{HOST}:{ports['s3.port']}"
    with running(
        command, folder / "server.log", lambda: takes_objects(endpoint), os.environ | KEYS | NO_METADATA
    ):
        yield f"{HOST}:{ports['filer.port']}.{ports['filer.port.grpc']}", endpoint


def main(weed, *command):
    os.environ.update(NO_METADATA)
    with tempfile.TemporaryDirectory(prefix="s3-") as folder, server(weed, Path(folder)) as (_, endpoint):
        return subprocess.run(command, env=os.environ | {"H5DIST_TEST_S3": endpoint}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
