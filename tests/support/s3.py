"""A real S3 server, SeaweedFS, on loopback."""

import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pyarrow import fs

from tests.support.commands import eventually
from tests.support.tools import require

SECRET = "a-secret-of-the-object-store"
_PORTS = [f"-{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@dataclass
class ObjectStore:
    url: str

    @property
    def env(self):
        keys = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": SECRET}
        return keys | {"AWS_ENDPOINT_URL": self.url, "AWS_DEFAULT_REGION": "us-east-1"}

    @property
    def client(self):
        options = {"endpoint_override": self.url, "region": "us-east-1", "allow_bucket_creation": True}
        return fs.S3FileSystem(access_key="tests", secret_key=SECRET, **options)

    def put(self, path, content):
        with self.client.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    def is_ready(self):
        try:
            self.client.create_dir("corpus")
            self.put("corpus/ready", b"1")
        except OSError:
            return False
        return True


@contextmanager
def running_store(folder):
    require("weed")
    with ExitStack() as held:
        ports = {flag: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for flag in _PORTS}
    user = {"name": "tests", "credentials": [{"accessKey": "tests", "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += [f"{flag}={port}" for flag, port in ports.items()] + ["-s3.port.iceberg=0", "-s3.config=users.json"]
    command += ["-dir=.", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=32", "-volume.minFreeSpace=0", "-master.peers=none"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            store = ObjectStore(f"http://127.0.0.1:{ports['-s3.port']}")
            eventually(lambda: server.poll() is not None or store.is_ready())
            assert server.poll() is None, (folder / "log").read_text()
            yield store
        finally:
            server.kill()
