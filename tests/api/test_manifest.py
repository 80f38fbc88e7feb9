"""Reading a manifest, and `kubetune validate`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kubetune_api.errors import InputError
from kubetune_api.kubectl_yaml import Loader
from kubetune_api.manifest import MAX_BYTES, load_manifest
from kubetune_api.runid import run_id

EXAMPLE = Path(__file__).parents[2] / "examples/cluster.yaml"
JOB = """\
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: gsm8k, labels: {team: maths}}
spec:
  model: {name: team/model}
  data:
    train: [{path: train.jsonl}]
"""


@pytest.fixture
def load(tmp_path):
    def run(text=JOB, *overrides):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_manifest(tmp_path / "job.yaml", overrides)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + JOB.replace("\n", "\r\n"),
        JOB.encode("utf-16"),
        f"---\n{JOB}---\n",
        f"kind: Secret\n---\n{JOB}",
        JOB + "  training:\n  adapter: {rank: 16.0}\nstatus: {observedGeneration: 1}\n",
    ],
)
def test_a_manifest_as_people_save_it(load, text):
    assert load(text) == load()


def test_numbers_and_dates_are_read_as_kubectl_reads_them(load):
    spec = load(JOB + "  training: {learningRate: 3e-4, maxSteps: 1e3}", "model.revision=2024-01-05").spec
    assert (spec.training.learning_rate, spec.training.max_steps, spec.model.revision) == (0.0003, 1000, "2024-01-05")


@pytest.mark.parametrize("text", ["12:30", "1:30.5", "=", "y"])
def test_a_bare_word_is_text_and_is_stored_in_quotes(load, text):
    manifest = load(f"{JOB}    instruction: {text}")
    assert manifest.spec.data.instruction == text
    assert f"instruction: '{text}'" in manifest.to_yaml()


def test_the_learning_rate_follows_the_adapter(load):
    changes = [(), ("adapter.type=none",), ("model.fromScratch=true",), ("model.fromScratch=true", "relora.every=5")]
    assert [load(JOB, *change).spec.value("training", "learningRate") for change in changes] == [2e-4, 2e-5, 2e-5, 2e-4]


def test_overrides_reach_into_lists_and_absent_sections(load):
    spec = load(JOB, "data.train[0].maxRows=5", "spec.adapter.targetModules=[a, b]", "data.train.0.path=a=b.csv").spec
    assert (spec.data.train[0].max_rows, spec.data.train[0].path) == (5, "a=b.csv")
    assert spec.adapter.target_modules == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    ["4419546e55", "0123456701", "1.10", "no", "Rank #1", "#1", "Answer: 4", "[INST]", '"A" or', '"A" # B', "a\nb"],
)
def test_an_override_of_text_is_taken_as_typed(load, text):
    fields = ["model.revision", "data.instruction", "data.train[0].columns.prompt", "cluster.podAnnotations.note"]
    spec = load(JOB, "model.extraTokens=[a]", *(f"{field}={text}" for field in [*fields, "model.extraTokens[0]"])).spec
    assert [spec.model.revision, spec.data.instruction, spec.data.train[0].columns.prompt] == [text] * 3
    assert (spec.cluster.pod_annotations, spec.model.extra_tokens) == ({"note": text}, [text])


def test_an_override_is_yaml_in_quotes_as_null_and_where_the_field_takes_more_than_text(load):
    texts = ['data.instruction="Q:\\n"', "model.revision='null'", "data.version=1", "data.version=null"]
    spec = load(JOB, *texts, "model.config.rope_theta=1e6", "runtime.compile=false").spec
    assert (spec.data.instruction, spec.model.revision, spec.data.version) == ("Q:\n", "null", None)
    assert (spec.model.config, spec.runtime.compile) == ({"rope_theta": 10**6}, False)


@given(
    st.text("0123456789abcdef", min_size=10, max_size=10) | st.from_regex(r"[0-9]{1,7}[be]?[0-9]{2}", fullmatch=True)
)
def test_any_run_id_passes_through_an_override_and_the_resolved_manifest(revision):
    manifest = load_manifest(EXAMPLE, [f"model.revision={revision}"])
    assert yaml.load(manifest.to_yaml(), Loader)["spec"]["model"]["revision"] == revision


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (
            JOB,
            "training.learning_rate=1",
            "spec.training.learning_rate: unknown field; the nearest known one is learningRate",
        ),
        (JOB, "data.train[0].pth=a", "spec.data.train[0].pth: unknown field; the nearest known one is path"),
        (JOB, "training.batchSize=0", "spec.training.batchSize: Input should be greater than or equal to 1"),
        (JOB, "training.batchSize=yes", "spec.training.batchSize: Input should be a valid integer"),
        (JOB, "training.learningRate=.nan", "spec.training.learningRate: Input should be a finite number"),
        (JOB, "model.config={rope: {factor: null}}", "spec.model.config: Value error, factor is null"),
        (JOB, "model=gpt2", "spec.model: Input should be a mapping"),
        (JOB, "model={name: a, revision: 4419546e55}", "revision: Input should be a valid string. Put it in quotes"),
        (JOB, "model.name=", "spec.model.name: give either name or fromJob"),
        (JOB, "data.train[0].dataset=a/b", "spec.data.train[0].path: give exactly one of path, dataset"),
        (JOB, "data.train[3].path=a", "--set data.train[3].path: the manifest has no such place"),
        (JOB, "training.maxSteps", "expected field=value"),
        (JOB.replace("gsm8k", "../up"), "task=sft", "metadata.name"),
        (JOB + "  model: {name: other}", "task=sft", "job.yaml, line 8: model appears twice"),
        (JOB + "\ttask: sft", "task=sft", "job.yaml, line 8"),
        (f"{JOB}---\n{JOB}", "task=sft", "expected one FineTuneJob, found 2"),
        ("", "task=sft", "expected one FineTuneJob, found 0"),
    ],
)
def test_a_mistake_is_named(load, text, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text, override)


def test_a_huge_file_is_refused(load):
    with pytest.raises(InputError, match="at most 1,048,576 bytes"):
        load(JOB + "#" * MAX_BYTES)


def test_the_resolved_manifest_is_the_same_run_from_any_folder(load, tmp_path):
    manifest = load(JOB, "model.revision='1234e5'", "training.epsilon=1e-6")
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/job.yaml").write_text(manifest.to_yaml())
    again = load_manifest(tmp_path / "deep/job.yaml")
    assert (run_id(again.spec), again.locate("train.jsonl")) == (run_id(manifest.spec), tmp_path / "train.jsonl")


def test_validate_loads_no_heavy_library_and_exits_2_on_a_mistake(load, tmp_path):
    def validate(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "kubetune", "validate", tmp_path / "job.yaml", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    expected, good, bad = run_id(load().spec), validate(), validate("--set", "adapter.rnk=1")
    assert (good.returncode, good.stdout) == (0, f"gsm8k is valid. Run id: {expected}\n")
    assert not re.search(r"\| +(torch|transformers|huggingface_hub|kopf|kubernetes)$", good.stderr, re.MULTILINE)
    assert bad.returncode == 2
    assert bad.stderr.endswith("spec.adapter.rnk: unknown field; the nearest known one is rank\n")


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("epochs=3", "Did you mean spec.training.epochs?"),
        ("training.max_rows=3", "Did you mean spec.data.train[].maxRows?"),
        ("adapter.lora_r=8", "docs/migrating.md"),
        ("model=gpt2", "such as {name: ...}"),
        ("data.train=[rows.jsonl]", "such as {path: ...}"),
        ("export.hubRepo=mine", "should be OWNER/NAME"),
        ("rewards=[{type: python, function: scores.brief}]", "function: Input should be FILE.py:FUNCTION"),
        ("evaluation.metrics=[{type: chrf, name: chr F}]", "name: Input should be letters, digits"),
        ("model={fromJob: runs/sft}", "fromJob: Input should be a Kubernetes name"),
        ("training.temperature=0.7", "Replies are drawn at sampling.temperature"),
    ],
)
def test_a_usual_slip_is_answered_with_what_to_write(override, advice):
    with pytest.raises(InputError) as error:
        load_manifest(EXAMPLE, [override])
    assert advice in str(error.value)
