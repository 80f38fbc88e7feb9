"""A wheel and a git URL, each installed into a new environment and used from outside the checkout.

It installs torch, and downloads the demo's model. The git URL has only what is committed.
"""

import os
import shlex
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_a_wheel_and_a_git_url_each_run_the_demo(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    shutil.copytree(ROOT / "examples/demo", tmp_path / "demo")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"PATH": f"{tmp_path}/venv/bin:{env['PATH']}", "PIP_CONSTRAINT": str(ROOT / "constraints.txt")}

    def run(*command, code=0):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def follow_the_advice(*command, code):
        run(*shlex.split(run(*command, code=code).partition("To install it: ")[2].splitlines()[0]))

    run("pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    run("pip", "install", *tmp_path.glob("dist/*.whl"))
    assert "demo is valid" in run("kubectl-tune", "validate", "demo/job.yaml")
    run(ROOT / "hack/install-torch", "pip")
    follow_the_advice("kubetune", "run", "demo/job.yaml", code=1)
    run("kubetune", "run", "demo/job.yaml", "--output", "wheel", "--metrics-port", "0")
    assert "Kubernetes" in run("kubetune", "generate", "wheel", "What is kubetune?")

    run("pip", "uninstall", "--yes", "kubetune")
    run("pip", "install", f"git+{ROOT.as_uri()}")
    job = ["demo/job.yaml", "--output", "git", "--metrics-port", "0", "--set", "training.maxSteps=2"]
    follow_the_advice("kubetune", "run", *job, "--set", "tracking.tensorboard=true", code=2)
    run("kubetune", "run", *job, "--set", "tracking.tensorboard=true")
    run("kubetune", "report", "wheel", "git")
    assert "2 runs" in (tmp_path / "report.html").read_text()
