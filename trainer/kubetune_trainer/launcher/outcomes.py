"""Builds the `Result` that says how an attempt ended."""

import signal
from collections.abc import Iterable
from pathlib import Path

from kubetune_api.errors import ExitCode, KubetuneError, NcclError, PeerLostError, disk_error
from kubetune_api.records import Progress, Report, Result
from kubetune_api.text import fit_to_show
from kubetune_trainer.runtime import gpu_errors
from kubetune_trainer.storage.exports import model_digest
from kubetune_trainer.storage.rundir import MODEL

_TERMINATION_MESSAGE_BYTES = 4096
_MAX_MESSAGE_BYTES = 2000


def succeeded(report: Report, exports: dict[str, str]) -> Result:
    message = f"trained for {_steps(report)} steps" + "".join(f"; {name} in {path}" for name, path in exports.items())
    return _result(report, ExitCode.DONE, "Completed", message).model_copy(update={"exports": exports})


def prepared(report: Report, message: str) -> Result:
    return _result(report, ExitCode.DONE, "Prepared", message)


def interrupted(report: Report) -> Result:
    return _result(report, ExitCode.INTERRUPTED, "Interrupted", "stopped by a signal; the same command resumes the run")


def failed(report: Report, error: BaseException) -> Result:
    error = gpu_errors.from_exception(error) or disk_error(error) or error
    if isinstance(error, KubetuneError):
        return _result(report, error.exit_code, error.reason, str(error))
    return _result(report, ExitCode.ERROR, "Error", f"{type(error).__name__}: {error}")


def crashed(report: Report, exit_code: int, uncaught: str = "") -> Result:
    """Build the result for a worker that exited without one. A negative exit code is the signal that killed it.

    `uncaught` is the message of the C++ exception that aborted it, if one did.
    """
    if exit_code == -signal.SIGTERM:
        return interrupted(report)
    if error := gpu_errors.from_message(uncaught):
        return _result(report, error.exit_code, error.reason, str(error))
    how = f"was killed by signal {-exit_code}" if exit_code < 0 else f"ended with status {exit_code}"
    hint = ", as happens when memory runs out" if exit_code == -signal.SIGKILL else uncaught and f": {uncaught}"
    return _result(report, ExitCode.ERROR, "Crashed", f"a training process {how}{hint}")


def for_the_scheduler(result: Result) -> Result:
    """Add the model's digest, and leave out the last figures of so many that a termination message would be cut."""
    if MODEL in result.exports:
        result = result.model_copy(update={"model_digest": model_digest(Path(result.exports[MODEL]))})
    while len(result.to_json().encode()) > _TERMINATION_MESSAGE_BYTES and result.evaluations:
        fewer = {split: dict([*values.items()][:-1]) for split, values in result.evaluations.items() if len(values) > 1}
        result = result.model_copy(update={"evaluations": fewer or None})
    return result


def root_cause(results: Iterable[Result]) -> Result:
    """Pick the result that names the cause of a failure, rather than its effect on the other ranks."""

    def rank(result: Result) -> tuple[bool, ...]:
        return (
            result.exit_code != ExitCode.DONE,
            result.reason != PeerLostError.reason,
            result.reason != NcclError.reason,  # NCCL cannot always tell that a process has gone.
            not result.exit_code.retryable,
            result.outcome == "Failed",
            bool(result.exports),
        )

    return max(results, key=rank)


def _steps(report: Report) -> int:
    return report.progress.step if report.progress else 0


def _result(report: Report, exit_code: ExitCode, reason: str, message: str) -> Result:
    progress = report.progress or Progress()
    return Result(
        **dict(report),
        outcome={ExitCode.DONE: "Succeeded", ExitCode.INTERRUPTED: "Interrupted"}.get(exit_code, "Failed"),
        reason=reason,
        message=fit_to_show(message).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore"),
        exit_code=exit_code,
        steps=progress.step,
        loss=progress.loss,
        eval_loss=progress.eval_loss,
    )
