"""The sampler and GRPO on a GPU. `make gpu` runs these."""

import math

import pytest

from tests.support import gpus
from tests.support.rewards import grpo_job

pytestmark = gpus.MARKS

SETTINGS = {"data": {"validationFraction": 0.25}, "training": {"beta": 0.1, "learningRate": 1e-3}}


@pytest.mark.parametrize("architecture", ["mistral", "bloom"])
def test_grpo_draws_the_replies_that_the_cpu_draws(tiny, tmp_path, architecture):
    this = grpo_job(tmp_path, tiny(architecture), **SETTINGS)
    run, expected = this.run("--processes", 1, gpu=True), this.run(output="cpu")
    assert run.column("samples") == expected.column("samples")
    assert run.column("gradNorm") == pytest.approx(expected.column("gradNorm"), rel=1e-3)
    assert run.evaluations[0]["worst"] == expected.evaluations[0]["worst"]


def test_grpo_samples_in_the_default_type(tiny, tmp_path):
    run = grpo_job(tmp_path, tiny(), model={"dtype": "auto"}, **SETTINGS).run("--processes", 1, gpu=True)
    assert run.steps[0]["kl"] == pytest.approx(0, abs=1e-4)
    assert all(0 < norm < math.inf for norm in run.column("gradNorm"))
