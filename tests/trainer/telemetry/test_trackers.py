"""Each tracker's real client, with no server: what it stored is read back by the same library."""

import json
import socket
import struct
import threading

import pytest

from kubetune_api.records import StepRecord
from kubetune_trainer.telemetry.events import Started
from kubetune_trainer.telemetry.history import History
from kubetune_trainer.telemetry.trackers import async_tracker
from tests.support.faults import AtFileOperation, MidStep, fill_the_disk, terminate_the_command
from tests.support.jobs import Job, sums

KEY = "0123456789abcdef" * 2 + "01234567"
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": KEY}
STEPS = [1, 2, 3, 4, 5]


def homes(folder):
    return {f"WANDB_{kind}_DIR": str(folder / "wandb") for kind in ("CACHE", "CONFIG", "DATA")}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, tiny):
    """A tracked run that was stopped after step 3, lost that step's checkpoint, and was run again."""
    folder = tmp_path_factory.mktemp("tracked")
    (folder / "score.py").write_text("def size(prompt, completion, row):\n    return len(row['prompt'] + completion)\n")
    scorer = {"type": "python", "name": "size", "function": "score.py:size"}
    this = Job(
        folder,
        tiny(),
        sums(12),
        data={"validationFraction": 0.25},
        training={"maxSteps": 5},
        evaluation={"every": 2, "samples": 1, "maxNewTokens": 2, "metrics": [scorer]},
        checkpoint={"every": 2},
        tracking={"tensorboard": True, "wandb": True, "mlflow": True, "project": "sums"},
    )
    env = QUIET | homes(folder) | {"WANDB_MODE": "offline", "MLFLOW_ALLOW_FILE_STORE": "true"}
    env["MLFLOW_TRACKING_URI"] = (folder / "mlruns").as_uri()
    this.start(env=env, fault=MidStep(3, terminate_the_command)).expect(75)
    (this.run_at() / "checkpoints/step-00000003/checkpoint.json").unlink()
    assert "tracking." not in this.start(env=env).expect(0).err
    return this.run_at()


def wandb_records(path):
    """A .wandb file is a LevelDB log: a 7-byte header, then pieces that each have one too, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_every_tracker_has_one_run_with_each_step_once(resumed, monkeypatch):
    for name, value in (QUIET | {"MLFLOW_ALLOW_FILE_STORE": "true"}).items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = pytest.approx(dict(zip(STEPS, resumed.column("loss"), strict=True)))
    scores = pytest.approx({line["step"]: line["metrics"]["size"] for line in resumed.evaluations})
    board = EventAccumulator(str(resumed / "tracking/tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == STEPS
    assert {event.step: event.value for event in board.Scalars("train/loss")} == losses
    assert [event.step for event in board.Scalars("validation/loss")] == [2, 4, 5]
    assert {event.step: event.value for event in board.Scalars("validation/size")} == scores
    assert len(board.Tensors("validation/samples/text_summary")) == 3

    client = MlflowClient((resumed.path.parent / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("sums").experiment_id])
    assert (run.info.status, run.data.params["data.train.0.path"]) == ("FINISHED", "train.jsonl")
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert [metric.step for metric in history] == STEPS
    assert {metric.step: metric.value for metric in history} == losses
    assert {m.step: m.value for m in client.get_metric_history(run.info.run_id, "validation/size")} == scores

    first, second = (list(wandb_records(path)) for path in sorted(resumed.path.glob("tracking/wandb/*/*.wandb")))
    ((project, _),) = {(r.run.project, r.run.run_id) for r in first + second if r.HasField("run")}
    assert project == "sums"
    assert [any(r.HasField("preempting") for r in records) for records in (first, second)] == [True, False]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in second]
    assert {row["step"]: row["train/loss"] for row in rows if "train/loss" in row} == losses
    assert {row["step"]: row["validation/size"] for row in rows if "validation/size" in row} == scores
    assert not any(KEY.encode() in path.read_bytes() for path in resumed.path.rglob("*") if path.is_file())


def test_trackers_that_are_down_do_not_stop_training(job, tmp_path):
    this = job(tracking={"wandb": True, "mlflow": True})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        env = QUIET | homes(tmp_path) | {"WANDB_BASE_URL": f"http://{address}", "WANDB_INIT_TIMEOUT": "1"}
        log = this.start(env=env | {"MLFLOW_TRACKING_URI": f"http://me:hunter2@{address}"}).expect(0).err
    assert all(f"tracking.{name} may lack the last metrics" in log for name in ("wandb", "mlflow"))
    assert "tracking.mlflow failed, and training goes on" in log
    assert "hunter2" not in log
    assert KEY not in log


def test_mlflows_status_follows_the_attempts_and_a_deleted_experiment_is_refused(job, tmp_path, monkeypatch):
    env = QUIET | {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    this, client = job(tracking={"mlflow": True, "project": "sums"}), MlflowClient()
    experiment = client.create_experiment("sums")
    in_the_export = AtFileOperation(tmp_path / "run", 1, fill_the_disk, "generation_config")
    for fault, code, status in (
        (MidStep(1, terminate_the_command), 75, "SCHEDULED"),
        (in_the_export, 1, "FAILED"),
        (None, 0, "FINISHED"),
    ):
        this.start(env=env, fault=fault).expect(code)
        assert [run.info.status for run in client.search_runs([experiment])] == [status]
    client.delete_experiment(experiment)
    assert "tracking.project: the MLflow experiment sums is deleted" in this.start(env=env, output="new").expect(2).err


def test_mlflow_needs_an_address(job):
    refused = job(tracking={"mlflow": True}).start(env={"MLFLOW_TRACKING_URI": ""}).expect(2).err
    assert "tracking.mlflow: set MLFLOW_TRACKING_URI" in refused


def test_a_tracker_that_comes_back_gets_what_it_missed():
    stored, failed, history = [], threading.Event(), History(120)

    class Flaky:
        def __init__(self):
            self.held = len(stored)

        def send(self, first, lines):
            if first and not failed.is_set():
                failed.set()
                raise ConnectionError
            stored.extend(line.step for line in lines)

        def close(self, outcome):
            stored.append(outcome)

    listener = async_tracker.AsyncTracker("flaky", Flaky)
    listener.on_event(Started(None, None, 0, has_steps_left=True), history)
    for step in range(1, 121):
        record = StepRecord(step=step, loss=1, learning_rate=1, grad_norm=1, tokens=1, supervised_tokens=1, seconds=1)
        history.add(record)
        listener.on_event(record, history)
    assert failed.wait(60)
    listener.close("Succeeded")
    assert stored == [*range(1, 121), "Succeeded"]
