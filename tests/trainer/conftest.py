import functools

import pytest

from tests.support.jobs import Job, sums
from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of an architecture, made once."""

    @functools.cache
    def folder(architecture="llama", **config):
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **config)

    return folder


@pytest.fixture
def job(tmp_path, tiny):
    def make(rows=None, base=None, **spec):
        return Job(tmp_path, base or tiny(), rows, **spec)

    return make


@pytest.fixture
def this(request, job):
    """The job of the test module's `SPEC`, for a test to interrupt."""
    return job(sums(12), **request.module.SPEC)


@pytest.fixture(scope="module")
def unbroken(request, tmp_path_factory, tiny):
    """The same job, run once with no interruption."""
    return Job(tmp_path_factory.mktemp("unbroken"), tiny(), sums(12), **request.module.SPEC).run()
