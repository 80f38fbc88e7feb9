"""model.fromJob, and the quality gate."""

import json
from dataclasses import replace

import pytest

from kubetune_api.kueue import QUEUE_LABEL
from kubetune_api.manifest import manifest_of
from kubetune_api.runid import run_id
from kubetune_operator.controller.dependents import Dependents
from kubetune_operator.controller.metrics import Metrics
from tests.operator.world import World, make_claim

DIGEST = "0123456789"
VALIDATED = {"validationFraction": 0.1}
GATE = {"metrics": [{"type": "exactMatch"}], "require": [{"metric": "exactMatch", "atLeast": 0.9}]}
FIGURES = {"validation": {"loss": 1.5, "exactMatch": 0.25}}
WAITING = ("Pending", "WaitingForUpstream")


class Follower(World):
    """A job that names the first of `upstreams`, each of which names the next."""

    def __init__(self, name, *upstreams, from_job=None, **changes):
        model = {"name": None, "fromJob": from_job or upstreams[0].job["metadata"]["name"]}
        super().__init__(name, model=model | changes.pop("model", {}), **changes)
        self.upstreams, self.upstream_claim = list(upstreams), None

    def observe(self, **more):
        jobs = tuple(world.observe().job for world in self.upstreams)
        self.upstream_claim = self.upstreams[0].claim if self.upstreams else self.upstream_claim
        return replace(super().observe(**more), upstreams=jobs, upstream_claim=self.upstream_claim)


def succeed(world, digest=DIGEST, export="model"):
    for pod in world.settle().running():
        world.exit(pod, 0, "Completed", step=100, exports={export: f"{world.run_dir}/{export}"}, modelDigest=digest)
    assert world.settle().status.phase == "Succeeded"
    return world


def miss_the_gate(world):
    world.exit(world.settle().pod(1), 0, "Completed")
    world.exit(world.pod(0), 4, "BelowRequirement", message="exactMatch is 0.25", evaluations=FIGURES)
    return world.settle()


@pytest.fixture
def sft():
    return World("sft", data=VALIDATED, evaluation=GATE).settle()


def test_a_missed_gate_fails_the_job_at_once_and_a_looser_one_is_judged_again(sft):
    status = miss_the_gate(sft).status
    assert (*sft.current, sft.ready.message) == ("Failed", "BelowRequirement", "exactMatch is 0.25")
    assert (status.attempt, status.model, status.evaluations) == (1, None, FIGURES)
    sft.edit(evaluation={"require": [{"metric": "exactMatch", "atLeast": 0.2}]})
    assert (succeed(sft).status.run_id, sft.status.evaluations) == (status.run_id, FIGURES)
    sft.edit(training={"seed": 1})
    assert sft.settle().status.evaluations is None


@pytest.mark.parametrize(
    ("edit", "phase"),
    [
        ({"require": [{"metric": "loss", "atMost": 1}]}, "Running"),
        ({"metrics": [*GATE["metrics"], {"type": "chrf"}]}, "Running"),
        ({"metricRows": 8}, "Running"),
        ({"samples": 2}, "Succeeded"),
    ],
)
def test_a_job_that_has_succeeded_is_judged_again_under_other_metrics(sft, edit, phase):
    run = succeed(sft).status.run_id
    sft.edit(evaluation=edit)
    assert (sft.settle().status.phase, sft.status.run_id) == (phase, run)


def test_a_pod_cannot_fill_the_status_with_figures(sft):
    many = {"no name": 1, "nan": float("nan")} | {f"m{number}": number for number in range(100)}
    sft.exit(sft.pod(0), 2, "InvalidInput", evaluations={"test": many, "other": many})
    assert sft.settle().status.evaluations == {"test": {f"m{number}": number for number in range(48)}}


def test_a_job_waits_with_nothing_made_and_then_reads_the_upstream_claim(sft, tmp_path):
    dpo = Follower("dpo", sft, cluster={"activeDeadlineSeconds": 60}).settle()
    dpo.wait(3600)
    assert (dpo.settle().current, dpo.ready.message) == (WAITING, "Waiting for the model of job sft.")
    assert (dpo.children, dpo.claim, dpo.status.run_id, dpo.events) == ({}, None, None, [])
    (metrics := Metrics()).remember("team", "dpo", dpo.status)
    labels = {"job_namespace": "team", "job_name": "dpo"}
    assert metrics.registry.get_sample_value("kubetune_job_awaiting_upstream", labels) == 1

    succeed(sft)
    assert dpo.settle().status.phase == "Running"
    assert dpo.status.upstream.revision == f"{sft.status.run_id}.{DIGEST}"
    pod = dpo.template["spec"]
    given = manifest_of(tmp_path, json.loads(dpo.template["metadata"]["annotations"]["kubetune.io/manifest"]))
    (mount,) = (one for one in pod["containers"][0]["volumeMounts"] if one["name"] == "kubetune-upstream")
    assert str(given.locate(given.spec.model.name)) == sft.status.model.path.replace("/workspace", mount["mountPath"])
    source = {"claimName": "sft-workspace", "readOnly": True}
    assert {"name": "kubetune-upstream", "persistentVolumeClaim": source} in pod["volumes"]
    assert run_id(given.spec) == dpo.status.run_id


def test_jobs_on_one_claim_need_no_second_mount(sft):
    dpo = Follower("dpo", succeed(sft), cluster={"storage": {"claimName": "sft-workspace"}})
    dpo.claim = sft.claim
    assert sft.run_dir in dpo.settle().template["metadata"]["annotations"]["kubetune.io/manifest"]
    assert all(volume["name"] != "kubetune-upstream" for volume in dpo.template["spec"]["volumes"])


@pytest.mark.parametrize("had_succeeded", [False, True])
@pytest.mark.parametrize("labels", [None, {QUEUE_LABEL: "gpus"}], ids=["alone", "queued"])
def test_a_new_upstream_run_stops_the_job_and_then_starts_it_anew(sft, had_succeeded, labels):
    dpo = Follower("dpo", succeed(sft), labels=labels)
    first = (dpo.prepare().admit() if labels else dpo).settle().status.run_id
    if had_succeeded:
        succeed(dpo)
    sft.edit(training={"seed": 1})
    sft.settle()
    status = dpo.settle(step=7).status
    assert (dpo.current, dpo.running()) == (WAITING, [])
    assert (status.model, status.checkpoint, status.restarts) == (None, None, 0)
    assert all(child.final for child in dpo.observe().children)
    assert f"A new model of job sft makes this another run. Run {first} stays" in str(dpo.events)
    succeed(sft)
    assert (dpo.prepare().admit() if labels else dpo).settle().status.phase == "Running"
    assert dpo.status.run_id != first


@pytest.mark.parametrize(("digest", "phase"), [(DIGEST, "Succeeded"), ("a" * 10, "Running")])
def test_an_upstream_that_is_checked_again_matters_only_if_its_model_changes(sft, digest, phase):
    dpo = succeed(Follower("dpo", succeed(sft)))
    sft.edit(export={"dtype": "float16"})
    sft.settle()
    assert dpo.settle().status.phase == "Succeeded"
    succeed(sft, digest)
    assert dpo.settle().status.phase == phase


def test_a_running_job_saves_while_its_upstream_is_checked_again_and_then_resumes(sft):
    dpo = Follower("dpo", succeed(sft)).settle()
    sft.edit(evaluation={"metricRows": 8})
    assert dpo.settle().status.phase == "Running"  # The operator has yet to see what the edit means.
    sft.settle()
    assert (dpo.settle(step=7).current, dpo.running()) == (WAITING, [])
    succeed(sft)
    assert (dpo.settle().status.phase, dpo.status.checkpoint.step) == ("Running", 7)


def test_no_job_starts_from_a_model_that_an_unseen_edit_may_replace(sft):
    succeed(sft).edit(training={"seed": 1})
    assert Follower("dpo", sft).settle().current == WAITING


def test_what_holds_up_a_chain_is_named_to_its_end(sft):
    dpo = Follower("dpo", miss_the_gate(sft)).settle()
    last = Follower("last", dpo, sft).settle()
    assert dpo.current == last.current == ("Pending", "UpstreamFailed")
    assert "job dpo, which waits for job sft, which failed (BelowRequirement): exactMatch is 0.25" in last.ready.message
    assert [event.warning for event in dpo.events] == [True]
    sft.edit(suspend=True)
    sft.settle()
    assert dpo.settle().current == ("Pending", "UpstreamSuspended")


def test_a_missing_upstream_a_cycle_and_a_lone_adapter_are_said(sft):
    lost = Follower("lost", from_job="absent").settle()
    assert lost.current == Follower("next", lost).settle().current == ("Pending", "UpstreamNotFound")
    assert "no FineTuneJob absent" in lost.ready.message
    assert "cycle: one -> two -> one." in Follower("one", Follower("two", from_job="one")).settle().ready.message
    assert "cycle: one -> one." in Follower("one", from_job="one").settle().ready.message
    assert "export.merged" in Follower("dpo", succeed(sft, None, "adapter")).settle().ready.message


def test_a_job_outlives_its_upstream_job_but_not_that_claim(sft):
    dpo = Follower("dpo", succeed(sft)).settle()
    dpo.upstreams = []
    dpo.delete(dpo.pod(1))
    assert (dpo.settle().status.phase, dpo.status.attempt) == ("Running", 2)
    dpo.upstream_claim = None
    dpo.delete(dpo.pod(1))
    assert dpo.settle().current == ("Pending", "UpstreamHasNoModel")


@pytest.mark.parametrize("digest", ["", f".{DIGEST}"])
def test_a_revision_keeps_a_job_on_an_earlier_run(sft, digest):
    earlier = succeed(sft).status.run_id
    unpinned = Follower("dpo", sft).settle().status
    dpo = Follower("dpo", sft, model={"revision": earlier + digest}).settle()
    sft.edit(training={"seed": 1})
    sft.settle()
    assert (dpo.settle().status.phase, dpo.status.attempt) == ("Running", 1)
    assert (dpo.status.upstream, dpo.status.run_id) == (unpinned.upstream, unpinned.run_id)


def test_a_job_that_began_on_an_earlier_run_goes_on_when_that_run_returns(sft):
    earlier = succeed(sft).status.run_id
    sft.edit(training={"seed": 1})
    dpo = Follower("dpo", succeed(sft), model={"revision": earlier}).settle()
    began = dpo.status.run_id
    sft.edit(training={"seed": 42})
    assert succeed(sft).status.run_id == earlier
    assert (dpo.settle().status.phase, dpo.status.attempt, dpo.status.run_id) == ("Running", 1, began)
    assert began


def test_several_nodes_on_a_claim_for_one_are_refused_before_the_upstream_has_trained(sft):
    sft.claim = make_claim("sft-workspace")
    assert Follower("dpo", sft).settle().current == ("Pending", "ClaimNotShared")
    assert Follower("dpo", sft, cluster={"nodes": 1}).settle().current == WAITING


def test_a_change_of_state_wakes_every_job_down_the_chain_and_progress_wakes_none(sft):
    dependents, dpo = Dependents(), Follower("dpo", sft)
    for world in (sft, dpo, Follower("last", dpo), Follower("other", from_job="other")):
        dependents.on_event(world.job, is_deleted=False)
    sft.job["status"]["progress"] = {"step": 5}
    assert dependents.on_event(sft.job, is_deleted=False) == []
    assert dependents.on_event(succeed(sft).job, is_deleted=False) == [("team", "dpo"), ("team", "last")]
    assert dependents.on_event(dpo.job, is_deleted=True) == [("team", "last")]
    assert dependents.on_event(sft.job, is_deleted=True) == []
