"""By default the tests run a seeded sample of their exhaustive cases. `--all` runs every one.

A test that is marked `sampled` and has several parameters runs pairwise: the fewest cases in which each value of each
parameter occurs, which another seed pairs otherwise. With one parameter it runs a third of its cases. Of the
tests that are marked `long`, `--long` runs a quarter.
"""

import random
from collections import defaultdict

import pytest

_SHARE = 8


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the long tests, and every case of the sampled ones")
    parser.addoption("--long", action="store_true", help="add a quarter of the long tests to the sample")
    parser.addoption("--seed", default="0", help="chooses the sample")


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if config.getoption("all"):
        return
    cases, long = defaultdict(list), defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and hasattr(item, "callspec"):
            cases[item.nodeid.partition("[")[0]].append(item)
        if item.get_closest_marker("long"):
            long[item.nodeid.partition("[")[0]].append(item)
    taken = -(-len(long) // 4) if config.getoption("long") else 0
    skipped = random.Random(config.getoption("seed")).sample(list(long), len(long) - taken)
    left_out = {item for name in skipped for item in long[name]}
    for name, some in cases.items():
        draws = random.Random(config.getoption("seed") + name)
        is_a_product = len(list(some[0].iter_markers("parametrize"))) > 1
        left_out |= set(some) - set(_covering(some, draws) if is_a_product else draws.sample(some, -(-len(some) // 3)))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def _covering(items, draws):
    def values(item):
        return {(name, repr(value)) for name, value in item.callspec.params.items()}

    items, missing = draws.sample(items, len(items)), set().union(*map(values, items))
    while missing:
        yield (best := max(items, key=lambda item: len(values(item) & missing)))
        missing -= values(best)


@pytest.fixture
def sample(request):
    """Takes a seeded eighth of a list, in its order."""

    def take(values):
        if request.config.getoption("all"):
            return values
        draws = random.Random(request.config.getoption("seed") + request.node.nodeid)
        return [values[at] for at in sorted(draws.sample(range(len(values)), -(-len(values) // _SHARE)))]

    return take
