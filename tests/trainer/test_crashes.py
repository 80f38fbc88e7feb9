import pytest

from tests.support.crashes import crash_at_every_file_operation

PARTS = 2


@pytest.mark.parametrize("part", range(PARTS))
def test_sigkill_at_every_file_operation(job, part):
    """From the first folder made, through two checkpoints, a pruning and the export, to the result."""
    this = job(adapter={"dropout": 0.1}, training={"maxSteps": 3}, checkpoint={"every": 2, "keep": 1})
    operations = "\n".join(crash_at_every_file_operation(this, part, PARTS))
    for expected in (
        "step-00000002",
        "step-00000003",
        "os.remove",
        "adapter_config",
        "generation_config",
        "result.json",
    ):
        assert expected in operations
