"""Programs that `make tools` fetches."""

import os
import shutil
import subprocess

import pytest


def require(program):
    """Skip the test if the program is missing. In CI, that is a failure."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not on PATH: run make tools")
    return program


def output_of(program, *arguments, **options):
    done = subprocess.run([require(program), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
