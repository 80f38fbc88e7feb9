"""Data and exports in object storage, against a real server."""

import gzip
import signal
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest
from pyarrow import fs

from kubetune_trainer.export import upload
from tests.support.commands import Command
from tests.support.encoders import picture, png
from tests.support.faults import MidStep, power_cut
from tests.support.hub import serving
from tests.support.jobs import sums, write_rows
from tests.support.s3 import SECRET, running_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("s3")) as store:
        yield store


def test_objects_give_the_rows_that_files_give(job, store, vlm, tmp_path):
    folder, rows = tmp_path / "rows", sums(4)
    datasets.Dataset.from_list(rows).save_to_disk(folder / "saved")
    datasets.Dataset.from_list(rows).to_parquet(folder / "rows.parquet")
    write_rows(folder / "part-1.jsonl", [rows[0] | {"image": "red.png"}])
    (folder / "red.png").write_bytes(png(picture("red")))
    (folder / "part-2.csv.gz").write_bytes(gzip.compress(b"prompt;completion\r\nNA;007\r\n"))
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        store.put(f"corpus/rows/{path.relative_to(folder)}", path.read_bytes())

    def preview(top):
        sources = [{"path": f"{top}/{name}"} for name in ("saved", "rows.parquet", "part-*")]
        return Command("preview", job(None, vlm, data={"train": sources}).path, "--json", env=store.env).expect(0).out

    assert preview("s3://corpus/rows") == preview("rows")
    assert len(preview("rows").splitlines()) == 10


def test_a_streamed_object_resumes_and_may_not_change(job, store, tmp_path):
    data = {"train": [{"path": "s3://corpus/stream.jsonl"}], "streaming": True, "shuffleBuffer": 3}
    this = job(data=data, training={"maxSteps": 4}, checkpoint={"every": 2})
    content = (tmp_path / "train.jsonl").read_bytes()
    store.put("corpus/stream.jsonl", content)
    this.start(env=store.env, fault=MidStep(3, power_cut)).expect(-signal.SIGKILL)
    store.put("corpus/stream.jsonl", content.replace(b"plus", b"less"))
    assert "s3://corpus/stream.jsonl changed" in this.start(env=store.env).expect(2).err
    store.put("corpus/stream.jsonl", content)
    run = this.run(env=store.env)
    assert run.column("loss") == this.run("--set", "data.train[0].path=train.jsonl", output="local").column("loss")
    assert not any(SECRET.encode() in path.read_bytes() for path in run.path.rglob("*") if path.is_file())


def test_a_wrong_name_or_key_is_the_users_mistake_and_a_store_that_is_down_is_not(job, store):
    this = job(data={"train": [{"path": "s3://corpus/absent.jsonl"}]})
    assert "data.train[0].path: there is no object" in this.start(env=store.env).expect(2).err
    refused = this.start(env=store.env | {"AWS_SECRET_ACCESS_KEY": "wrong-key"}).expect(2).err
    assert "Check the URL and the AWS_ variables" in refused
    assert "wrong-key" not in refused
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = store.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert "the object store cannot be reached" in this.start(env=env).expect(1).err


def upload_only_once():
    """The client itself tries for seconds each time."""
    upload._PAUSES = ()


def test_the_export_is_copied_once_the_store_is_back_and_nothing_is_trained_again(job, store):
    this = job(export={"uri": "s3://corpus/my models/"})
    refused = this.start(env=store.env | {"AWS_SECRET_ACCESS_KEY": "wrong-key"}).expect(2).err
    assert "export.uri: s3://corpus/my models cannot be written" in refused
    assert not (this.run_at() / "metrics.jsonl").exists()

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler)) as broken:  # It answers 501.
        env = store.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{broken.server_port}"}
        assert (
            "the next attempt uploads it without training" in this.start(env=env, fault=upload_only_once).expect(1).err
        )
    before = this.run_at().metrics
    store.put("corpus/my models/model/model.safetensors.index.json", b"of an earlier export")

    run = this.run(env=store.env)
    assert run.metrics == before  # Steps taken again would have other times.
    objects = store.client.get_file_info(fs.FileSelector("corpus/my models", recursive=True))
    stored = {o.path: store.client.open_input_file(o.path).read() for o in objects if o.is_file}
    files = [path for name in ("model", "adapter") for path in (run / name).iterdir()]
    assert stored == {f"corpus/my models/{path.relative_to(run.path)}": path.read_bytes() for path in files}
