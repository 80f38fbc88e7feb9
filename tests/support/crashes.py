"""Cuts the power before every operation that changes a file of a run, one at a time."""

import os
import shutil
import signal

from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.seal import find_damage
from tests.support.faults import AtFileOperation, power_cut


def crash_at_every_file_operation(job, part, parts):
    """Tries every `parts`th operation from `part` on, to share the work out. Returns what they all are."""
    journal, run = job.folder / "journal", job.run_at()
    job.run(fault=AtFileOperation(run.path, journal=journal))
    expected, run_id, operations = run.outcome, run.result["runId"], journal.read_text().splitlines()
    resumed_from = set()
    changes = [number for number, text in enumerate(operations, 1) if not _only_reads(text)]
    for number in changes[part::parts]:
        shutil.rmtree(run.path, ignore_errors=True)
        job.start(fault=AtFileOperation(run.path, number, power_cut)).expect(-signal.SIGKILL)
        for step in run.checkpoints:
            assert find_damage(RunDirectory(run.path), run_id, step) is None, operations[number - 1]
        # Most operations touch only the attempt's own folder, and so leave a state that has been resumed before.
        if (state := _visible_state(run)) not in resumed_from:
            resumed_from.add(state)
            assert job.run().outcome == expected, operations[number - 1]
            assert [path.name for path in (run / ".attempts").glob("*/*")] == ["current"] or _was_finished(state)
    return operations


def _only_reads(operation):
    """A cut before it leaves what a cut before the next one leaves."""
    return operation.startswith("open ") and not int(operation.rpartition(" ")[2].strip(")")) & ~os.O_CLOEXEC


def _visible_state(run):
    names = frozenset(str(path.relative_to(run.path)) for path in run.path.glob("[!.]*/**/*"))
    top = frozenset(path.name for path in run.path.glob("*"))
    return top, names, len(run.metrics) if "metrics.jsonl" in top else 0


def _was_finished(state):
    return "result.json" in state[0]
