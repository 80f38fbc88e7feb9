import functools

import pytest

from tests.support.jobs import Job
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
