"""The devices of the `gpu` tests: simulated ones where HOSTCUDA_DEVICES is set, and otherwise the machine's.

Only the commands under test get the simulator. pytest's own process, which computes the references, stays as it is.
"""

import pytest
import torch

from tests import hostcuda

SIMULATED = hostcuda.DEVICES > 0
COUNT = hostcuda.DEVICES or torch.cuda.device_count()

MARKS = [
    pytest.mark.gpu,
    pytest.mark.sampled,
    pytest.mark.skipif(not COUNT, reason="no CUDA device; `make gpu` simulates two"),
]


def capability():
    return hostcuda.CAPABILITY if SIMULATED else torch.cuda.get_device_capability()
