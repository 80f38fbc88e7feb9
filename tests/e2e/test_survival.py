"""A two-node job loses a pod midway, resumes by itself, and leaves a model that has learned."""

import json
import os

import pytest

from tests.e2e.cluster import eventually
from tests.support.jobs import digest, sums, write_rows
from tests.support.rewards import GRPO, REWARDS, questions

pytestmark = pytest.mark.e2e

TINY_STEPS = 200
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def held_out_loss(folder, pairs):
    """The mean loss of the answers' tokens, with nothing but transformers."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for question, answer in pairs:
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        target = tokenizer.encode(answer, add_special_tokens=False)
        with torch.no_grad():
            loss = model(torch.tensor([prompt + target]), labels=torch.tensor([[-100] * len(prompt) + target])).loss
        total, count = total + loss.item() * len(target), count + len(target)
    return total / count


def survive(job, volume, *, steps, after_step, timeout):
    """Delete the second node's pod midway, and return the status once the job has succeeded."""
    kubectl = job.namespace.kubectl
    job.until_phase("Running", timeout)
    kubectl("get", "pods", "--selector", f"kubetune.io/job={job.name}", "--output=wide", show=True)
    victim = job.pod_names()[1]
    job.until_past(after_step, timeout)
    kubectl("delete", "pod", victim, show=True)
    saved = job.until(lambda status: status["attempt"] == 2 and "checkpoint" in status, timeout)["checkpoint"]["step"]
    kubectl("get", "ftj", job.name, show=True)
    kubectl("wait", "ftj", job.name, "--for=condition=Succeeded", f"--timeout={timeout}s", show=True)
    kubectl("get", "ftj", job.name, "--output=wide", show=True)
    kubectl("events", "--for", f"finetunejob/{job.name}", show=True)
    log = kubectl("logs", job.pod_names(attempt=2)[0], show=True)

    status = job.status
    assert after_step < saved < steps
    assert f"Resuming from step {saved} of" in log
    assert (status["attempt"], status["restartsByReason"], status["failures"]) == (2, {"PodDeleted": 1}, 0)
    assert status["model"] == {"claimName": volume.claim, "path": f"/workspace/{job.name}/{status['runId']}/model"}
    lines = map(json.loads, volume.read(f"/workspace/{job.name}/{status['runId']}/metrics.jsonl").splitlines())
    assert [line["step"] for line in lines if "split" not in line] == list(range(1, steps + 1))
    return status


@pytest.fixture(scope="module")
def undisturbed(apply_job, volume, tmp_path_factory):
    job = apply_job("undisturbed", training={"maxSteps": TINY_STEPS}, cluster={"nodes": 2})
    status = job.until_phase("Succeeded")
    assert status["attempt"] == 1
    yield digest(volume.download(status["model"]["path"], tmp_path_factory.mktemp("undisturbed")))
    job.delete()


def test_a_tiny_model_ends_as_if_nothing_had_happened(
    kubeflow, undisturbed, submit, volume, operator, tiny_model, tmp_path
):
    """As a PyTorchJob, where those run. The next test has the other backend."""
    backend = "pytorchjob" if kubeflow else "job"
    job = submit(f"tiny-{backend}", training={"maxSteps": TINY_STEPS}, cluster={"nodes": 2, "backend": backend})
    status = survive(job, volume, steps=TINY_STEPS, after_step=0, timeout=300)

    model = volume.download(status["model"]["path"], tmp_path)
    assert digest(model) == undisturbed
    held_out = [(row["prompt"], row["completion"]) for row in sums(16, seed=1)]
    assert held_out_loss(model, held_out) < held_out_loss(tiny_model, held_out)
    assert len(job.find(backend, attempt=2)) == 1
    assert job.events() == {("Normal", reason) for reason in ("Starting", "Running", "Succeeded")} | {
        ("Warning", "PodDeleted")
    }

    assert operator.metric("kubetune_jobs", phase="Succeeded") == 2
    assert operator.metric("kubetune_job_restarts_total", job_name=job.name, reason="PodDeleted") == 1
    assert operator.metric("kubetune_job_recovery_seconds_count") >= 1
    assert operator.metric("kubetune_reconcile_duration_seconds_count") >= 1
    assert operator.metric("kubetune_reconcile_errors_total") == 0
    job.delete()
    eventually(lambda: operator.metric("kubetune_job_restarts_total", job_name=job.name) is None)
    eventually(lambda: job.pod_names() == [])


@pytest.mark.long
def test_grpo_under_relora_ends_as_if_nothing_had_happened(submit, volume, tmp_path):
    steps, every = 30, 5
    (tmp_path / "rewards.py").write_text(REWARDS)
    volume.upload(tmp_path / "rewards.py", "rewards.py")
    volume.upload(write_rows(tmp_path / "questions", questions(40)), "questions.jsonl")
    spec = GRPO | {
        "adapter": {"dropout": 0},
        "relora": {"every": every},
        "data": {"train": [{"path": "questions.jsonl"}]},
        "training": {"maxSteps": steps},
        "cluster": {"nodes": 2, "backend": "job"},
    }
    expected = submit("grpo-undisturbed", **spec).until_phase("Succeeded")
    job = submit("grpo", **spec)
    status = survive(job, volume, steps=steps, after_step=every, timeout=300)

    models = [volume.download(s["model"]["path"], tmp_path / name) for name, s in (("a", expected), ("b", status))]
    assert digest(models[0]) == digest(models[1])
    logs = [volume.read(f"{one['model']['path']}/../metrics.jsonl").splitlines() for one in (expected, status)]
    rewards = [[json.loads(line)["reward"] for line in lines] for lines in logs]
    assert rewards[0] == rewards[1]
    assert len(set(rewards[0])) > 1
    last = steps - every
    assert status["snapshot"] == {"step": last, "path": f"/workspace/grpo/{status['runId']}/snapshots/step-{last:08}"}
    events = job.namespace.kubectl("events", "--for", f"finetunejob/{job.name}")
    assert all(f"adapter of step {step}." in events for step in range(every, steps, every))
    assert len(job.find("job", attempt=2)) == 1


@pytest.fixture(scope="module")
def gsm8k(test_data, volume, tmp_path_factory):
    """Puts the real model and its rows on the volume. Returns held-out rows, and the model's loss on them."""
    from huggingface_hub import snapshot_download

    def rows(name, count):
        return [json.loads(line) for line in (test_data / name).read_text().splitlines()[:count]]

    base = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    volume.upload(base, "smollm2")
    volume.upload(write_rows(tmp_path_factory.mktemp("gsm8k") / "rows", rows("gsm8k-train.jsonl", 48)), "gsm8k.jsonl")
    held_out = [(row["question"], row["answer"]) for row in rows("gsm8k-test.jsonl", 16)]
    return held_out, held_out_loss(base, held_out)


@pytest.mark.skipif(
    not os.environ.get("KUBETUNE_E2E_REAL_MODEL"), reason="takes minutes: set KUBETUNE_E2E_REAL_MODEL=1"
)
def test_a_real_model_learns_gsm8k(backend, gsm8k, submit, volume, tmp_path):
    job = submit(
        f"gsm8k-{backend}",
        show=True,
        model={"name": "smollm2"},
        data={"train": [{"path": "gsm8k.jsonl"}], "columns": {"prompt": "question", "completion": "answer"}},
        training={"maxSteps": 12, "learningRate": 5e-4},
        cluster={"nodes": 2, "backend": backend},
    )
    status = survive(job, volume, steps=12, after_step=4, timeout=900)

    (held_out, before), model = gsm8k, volume.download(status["model"]["path"], tmp_path)
    after = held_out_loss(model, held_out)
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after. SHA-256: {digest(model)['model.safetensors']}")
    assert after < before
