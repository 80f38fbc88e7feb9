import pytest

from tests.operator.world import World


@pytest.fixture(params=["pytorchjob", "job"])
def backend(request):
    return request.param


@pytest.fixture
def world(backend):
    """A two-node job that is running."""
    return World(cluster={"backend": backend}).settle()
