"""The health of a job as Argo CD reads it, and the example layouts. tests/e2e has the real kstatus read it."""

import json
import os
from pathlib import Path

import pytest
import yaml

from kubetune_api.manifest import parse_job
from kubetune_api.records import Report
from tests.operator.chart import rendered
from tests.operator.world import World
from tests.support.tools import output_of

ROOT = Path(__file__).parents[2]
GITOPS = ROOT / "examples/gitops"
CHECK = GITOPS / "argocd/health/finetunejob.lua"


def in_lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{in_lua(key)}] = {in_lua(item)}" for key, item in value.items()) + "}"
    return "{" + ", ".join(map(in_lua, value)) + "}" if isinstance(value, list) else json.dumps(value)


def health(job):
    """The check sees `obj` and next to no library, as it does in Argo CD."""
    script = f"""
        local health = setfenv(assert(loadfile({in_lua(str(CHECK))})), {{obj = {in_lua(job)}, ipairs = ipairs}})()
        io.write(health.status, ": ", health.message)
    """
    return output_of("lua5.1", "-", input=script)


def test_argo_cd_follows_a_job_through_its_life():
    world = World()
    assert health(world.job).startswith("Progressing: Waiting for the kubetune operator")
    assert health(world.job | {"status": {"observedGeneration": -1}}).startswith("Progressing: Waiting")
    progress = {"runId": world.settle().status.run_id, "progress": {"step": 7, "totalSteps": 40}}
    world.reconcile(report=Report.model_validate(progress))
    assert health(world.job).startswith("Progressing: Step 7/40. Attempt 1 is running")

    world.exit(world.pod(0), 2, "InvalidInput", message='row 3 has no "answer"')
    assert health(world.settle().job) == 'Degraded: row 3 has no "answer"'
    world.edit(suspend=True)
    assert health(world.job).startswith("Progressing: Waiting")
    assert health(world.settle().job).startswith("Suspended: ")
    world.edit(suspend=False)
    world.settle().finish()
    assert health(world.settle().job).startswith("Healthy: The model is in /workspace/demo/")


def test_the_component_adds_the_check_to_argo_cds_settings(tmp_path):
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}, "data": {"url": "kept"}}
    layout = {"resources": ["settings.yaml"], "components": [os.path.relpath(CHECK.parent, tmp_path)]}
    (tmp_path / "settings.yaml").write_text(json.dumps(settings))
    (tmp_path / "kustomization.yaml").write_text(json.dumps(layout))
    settings["data"]["resource.customizations.health.kubetune.io_FineTuneJob"] = CHECK.read_text()
    assert yaml.safe_load(output_of("kustomize", "build", tmp_path)) == settings


@pytest.mark.parametrize("tool", ["flux", "argocd"])
def test_each_layout_installs_the_chart_and_applies_valid_jobs(tool):
    *_, release = (body["spec"] for body in yaml.safe_load_all((GITOPS / tool / "operator.yaml").read_text()))
    jobs = yaml.safe_load((GITOPS / tool / "jobs.yaml").read_text())["spec"]
    if tool == "flux":
        chart, values, folder = release["chart"]["spec"]["chart"], release["values"], jobs["path"]
    else:
        source = release["source"]
        chart, values, folder = source["path"], source["helm"]["valuesObject"], jobs["source"]["path"]
    assert (ROOT / chart / "Chart.yaml").is_file()
    assert values["trainer"]["image"] in str(rendered(values)["Deployment"])
    namespace, job = yaml.safe_load_all(output_of("kustomize", "build", ROOT / folder))
    assert parse_job(job).metadata.namespace == namespace["metadata"]["name"]
