"""Which files go to a volume, and how they travel. A folder is the volume, and the pod's program runs here."""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from kubetune.cluster import agent
from kubetune.cluster.fetching import download_run
from kubetune.cluster.kubectl import Kubectl
from kubetune.cluster.local_files import find_local_files
from kubetune.cluster.submitting import Submission, upload_changes
from kubetune.cluster.volume import Volume
from kubetune_api.errors import InputError, KubetuneError
from kubetune_api.manifest import manifest_of
from tests.operator.manifests import manifest


@dataclass
class Pod:
    """`spoil` may change the bytes of a download on their way."""

    spoil: object = bytes
    downloaded: int = 0

    @contextlib.contextmanager
    def __call__(self, _python, *arguments):
        pipe = subprocess.PIPE
        with subprocess.Popen([sys.executable, "-IS", *arguments], stdin=pipe, stdout=pipe) as process:
            yield process.stdin, _Answer(self, process.stdout)


class _Answer:
    def __init__(self, pod, stream):
        self._pod, self._stream, self._files = pod, stream, None

    def read(self, size=-1):
        if size < 0:
            return self._stream.read()
        self._files = self._files or io.BytesIO(self._pod.spoil(self._stream.read()))
        self._pod.downloaded += len(chunk := self._files.read(size))
        return chunk


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return {name: folder / name for name in files}


def read(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def local_files(folder, *also, **spec):
    return find_local_files(manifest_of(folder / "job.yaml", manifest(**spec)), also)


def test_every_local_file_of_a_manifest_is_found(tmp_path):
    rows = json.dumps({"prompt": "Is this b.png?", "image": "pictures/é, 1.png"})
    wanted = {"base/config.json": "", "rows/a.jsonl": rows, "rows/pictures/é, 1.png": "", "pool.txt": "", "more/x": ""}
    wanted |= {"rows/b.csv": "prompt,image\nWhat?,../c.jpg", "c.jpg": ""}
    write(tmp_path / "job", wanted | {"base/.git/HEAD": "", "rows/pictures/unused.png": "", "notes.txt": ""})
    write(tmp_path, {"held.jsonl": ""})
    sources = ["./rows/*.*", "s3://corpus/a.jsonl", "/workspace/a.jsonl", "there.jsonl"]
    data = {"train": [{"path": path} for path in sources], "validation": [{"path": "../held.jsonl"}]}
    found = local_files(
        tmp_path / "job", "more", model={"tokenizer": "a/b"}, data=data | {"instructionFile": "pool.txt"}
    )
    outside = f"uploads{tmp_path.resolve()}/held.jsonl"
    assert found.files.keys() == {*wanted, outside}
    assert found.moved == {"data.validation[0].path": outside}
    assert found.absent == {"data.train[3].path": "there.jsonl"}


def test_an_image_that_could_not_be_reached_on_the_volume_is_refused(tmp_path):
    write(tmp_path, {"job/train.jsonl": '{"image": "../a.png"}', "a.png": ""})
    with pytest.raises(InputError, match=r"train\.jsonl names the image \.\./a\.png"):
        local_files(tmp_path / "job")


def test_a_json_array_on_one_line_may_be_longer_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr("kubetune_trainer.data.files.MAX_ROW_CHARACTERS", 100)
    rows = [{"prompt": "What?", "completion": "That."}] * 10 + [{"image": "a.png"}]
    files = write(tmp_path, {"rows.json": json.dumps(rows), "a.png": ""})
    assert local_files(tmp_path, data={"train": [{"path": "rows.json"}]}).files == files


def test_a_manifest_is_read_once_so_it_may_come_from_a_pipe(tmp_path):
    (rows,) = write(tmp_path, {"rows.jsonl": ""}).values()
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        json.dump(manifest(data={"train": [{"path": str(rows)}]}), pipe)
    with os.fdopen(reading):
        submission = Submission(Kubectl(), Path(f"/dev/fd/{reading}"), ["data.train[0].maxRows=5"], [])
    assert submission._job["spec"]["data"]["train"] == [{"path": f"uploads{rows}", "maxRows": 5}]
    assert submission._spec.data.train[0].path == f"uploads{rows}"


def test_a_file_is_replaced_only_until_a_run_has_trained_on_it(tmp_path):
    volume, files = Volume(Pod(), str(tmp_path / "volume")), {"a $(b) 'c'.jsonl": "1", "base/config.json": "2"}
    upload_changes(volume, write(tmp_path / "here", files))
    record = {"job/0123/run.json": json.dumps({"fingerprints": {"./base": ""}})}
    write(tmp_path / "volume", record)
    files["base/config.json"] = "3"
    upload_changes(volume, write(tmp_path / "here", files))
    assert read(tmp_path / "volume") == files | record

    (tmp_path / "volume/job/0123/checkpoints/step-00000001").mkdir(parents=True)
    with pytest.raises(InputError, match=r"another base/config\.json, on which .*job/0123 has trained"):
        upload_changes(volume, write(tmp_path / "here", {"base/config.json": "4"}))
    assert read(tmp_path / "volume") == files | record


def test_an_upload_that_is_cut_off_leaves_no_file(tmp_path):
    with pytest.raises(EOFError):
        agent.receive(tmp_path, {"rows.jsonl": (10, "")}, io.BytesIO(b"12345"))
    assert read(tmp_path) == {}


def test_a_download_goes_on_where_it_was_cut_and_is_never_left_wrong(tmp_path):
    files, output = {"model/model.safetensors": "w" * 100, "model/empty": "", "run.json": "{}"}, tmp_path / "fetched"
    write(tmp_path / "run", files | {"checkpoints/step-00000001/weights.safetensors": "not wanted"})

    def download(pod):
        download_run(Volume(pod, str(tmp_path / "run")), "model", output)
        return pod.downloaded

    with pytest.raises(KubetuneError, match=r"model\.safetensors could not be copied: its checksum differs"):
        download(Pod(spoil=bytes.upper))
    assert not output.exists()
    assert download(Pod(spoil=lambda content: content[:40])) == 100
    assert read(output) == files
    assert download(Pod()) == 0
    Path(output / "run.json").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        download(Pod())
