"""Which files go to a volume, and how they travel. A folder is the volume, and the pod's program runs here."""

import io
import json
import os
from pathlib import Path

import pytest
import yaml

from kubetune.cluster import agent
from kubetune.cluster.fetching import download_run
from kubetune.cluster.kubectl import Kubectl
from kubetune.cluster.local_files import Upload, find_local_files
from kubetune.cluster.submitting import Submission
from kubetune.cluster.volume import Volume
from kubetune_api.errors import InputError, KubetuneError
from kubetune_api.manifest import manifest_of
from tests.cli.cluster import Pod
from tests.operator.manifests import manifest


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return {name: folder / name for name in files}


def read(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def local_files(folder, *also, **spec):
    return find_local_files(manifest_of(folder / "job.yaml", manifest(**spec)), also, {})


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
    outside = f"outside{tmp_path.resolve()}/held.jsonl"
    (base, model), (rest, data) = found.uploads.items()
    assert (model.files.keys(), data.files.keys()) == ({"base/config.json"}, {*wanted, outside} - {"base/config.json"})
    assert found.paths == {
        "model.name": f"{base}/base",
        "data.train[0].path": f"{rest}/rows/*.*",
        "data.validation[0].path": f"{rest}/{outside}",
        "data.instructionFile": f"{rest}/pool.txt",
    }
    assert found.absent == {"data.train[3].path": "there.jsonl"}


def test_an_image_that_could_not_be_reached_on_the_volume_is_refused(tmp_path):
    write(tmp_path, {"job/train.jsonl": '{"image": "../a.png"}', "a.png": ""})
    with pytest.raises(InputError, match=r"train\.jsonl names the image \.\./a\.png"):
        local_files(tmp_path / "job")


def test_a_json_array_on_one_line_may_be_longer_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr("kubetune_trainer.data.readers.text_files.MAX_ROW_CHARACTERS", 100)
    rows = [{"prompt": "What?", "completion": "That."}] * 10 + [{"image": "a.png"}]
    files = write(tmp_path, {"rows.json": json.dumps(rows), "a.png": ""})
    (upload,) = local_files(tmp_path, data={"train": [{"path": "rows.json"}]}).uploads.values()
    assert upload.files == files


def test_a_manifest_is_read_once_so_it_may_come_from_a_pipe(tmp_path):
    (rows,) = write(tmp_path, {"rows.jsonl": ""}).values()
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        json.dump(manifest(data={"train": [{"path": str(rows)}]}), pipe)
    with os.fdopen(reading):
        submission = Submission(Kubectl(), Path(f"/dev/fd/{reading}"), ["data.train[0].maxRows=5"], [])
    (source,) = submission._jobs[0].body["spec"]["data"]["train"]
    assert (source["path"].endswith(f"/outside{rows}"), source["maxRows"]) == (True, 5)
    assert submission._jobs[0].spec.data.train[0].path == source["path"]


def test_a_config_map_of_rows_in_the_manifests_file_is_part_of_the_run(tmp_path):
    cluster = {
        "volumes": [{"name": "a", "configMap": {"name": "rows"}}],
        "volumeMounts": [{"name": "a", "mountPath": "/a"}],
    }
    job = manifest(data={"train": [{"path": "/a/train.jsonl"}]}, cluster=cluster)

    def version(name, rows):
        other = {"kind": "ConfigMap", "metadata": {"name": name}, "data": {"train.jsonl": rows}}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump_all([other, job]))
        return Submission(Kubectl(), tmp_path / "job.yaml", [], [])._jobs[0].spec.data.version

    assert version("rows", "1") == version("rows", "1") != version("rows", "2")
    assert version("unrelated", "1") is None


def test_each_version_has_its_own_folder_and_only_what_changed_is_sent(tmp_path):
    volume, odd = Volume(Pod(), str(tmp_path / "volume")), "a $(b) 'c'.jsonl"

    def send(files):
        upload = Upload(write(tmp_path / "here", files))
        volume.upload_folder(upload.folder, upload.files, upload.listing)
        return tmp_path / "volume" / upload.folder

    first, second = send({odd: "1", "b/c.png": "2"}), send({odd: "3", "b/c.png": "2"})
    assert (read(first), read(second)) == ({odd: "1", "b/c.png": "2"}, {odd: "3", "b/c.png": "2"})
    assert (first / "b/c.png").samefile(second / "b/c.png")
    (first / odd).write_text("damaged")
    assert (send({odd: "1", "b/c.png": "2"}), read(first)[odd]) == (first, "1")


def test_a_folder_has_no_name_until_it_is_whole(tmp_path):
    volume, upload = Volume(Pod(), str(tmp_path / "volume")), Upload(write(tmp_path / "here", {"a": "1", "b": "2"}))
    folder = upload.folder
    write(tmp_path / "here", {"b": ""})
    with pytest.raises(KubetuneError, match="b could not be copied"):
        volume.upload_folder(folder, upload.files, upload.listing)
    assert not (tmp_path / "volume" / folder).exists()


def test_an_upload_that_is_cut_off_leaves_no_file(tmp_path):
    with pytest.raises(EOFError):
        agent.receive(tmp_path, {"rows.jsonl": (10, "")}, io.BytesIO(b"12345"))
    assert read(tmp_path) == {}


def test_a_download_goes_on_where_it_was_cut_and_is_never_left_wrong(tmp_path):
    files, output = {"model/model.safetensors": "w" * 100, "model/empty": "", "run.json": "{}"}, tmp_path / "fetched"
    write(tmp_path / "run", files | {"checkpoints/step-00000001/weights.safetensors": "not wanted"})

    def download(pod):
        download_run(Volume(pod, str(tmp_path / "run")), "model", output, {})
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


def test_python_files_are_uploaded_and_a_metrics_changes_no_other_path(tmp_path):
    def paths():
        metric, reward = ({"type": "python", "function": f"{name}.py:score", "name": name} for name in ("one", "two"))
        data = {"transform": "code/shape.py:row", "validationFraction": 0.1}
        return local_files(tmp_path, task="grpo", data=data, rewards=[reward], evaluation={"metrics": [metric]}).paths

    (tmp_path / "code").mkdir()
    for name in ("train.jsonl", "code/shape.py", "one.py", "two.py"):
        (tmp_path / name).write_text(name)
    before = paths()
    folder = before["data.train[0].path"].removesuffix("/train.jsonl")
    assert before["data.transform"] == f"{folder}/code/shape.py:row"
    assert before["rewards[0].function"] == f"{folder}/two.py:score"
    (tmp_path / "one.py").write_text("edited")
    assert [field for field, path in paths().items() if path != before[field]] == ["evaluation.metrics[0].function"]
