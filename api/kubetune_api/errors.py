"""The ways in which a run can end early, each with its exit status."""

import errno
import os
from enum import IntEnum
from typing import ClassVar


class ExitCode(IntEnum):
    DONE = 0
    ERROR = 1
    BAD_INPUT = 2
    DIVERGED = 3
    BELOW_REQUIREMENT = 4
    INTERRUPTED = 75

    @property
    def retryable(self) -> bool:
        return self in (ExitCode.ERROR, ExitCode.INTERRUPTED)


class KubetuneError(Exception):
    """A failure whose message says it all, and so is shown with no traceback."""

    exit_code: ClassVar[ExitCode] = ExitCode.ERROR
    reason: ClassVar[str] = "Error"


class InputError(KubetuneError):
    """The manifest, the model or the data is wrong. Running again cannot help."""

    exit_code = ExitCode.BAD_INPUT
    reason = "InvalidInput"


class GpuUnavailableError(KubetuneError):
    """The run has GPUs that it cannot use. Running again cannot help until the machine or the image changes."""

    exit_code = ExitCode.BAD_INPUT
    reason = "GpuUnavailable"


class DivergedError(KubetuneError):
    """The loss or the gradient stopped being finite."""

    exit_code = ExitCode.DIVERGED
    reason = "Diverged"


class BelowRequirementError(KubetuneError):
    """The finished model misses evaluation.require. Its export stays on the volume, and is not uploaded."""

    exit_code = ExitCode.BELOW_REQUIREMENT
    reason = "BelowRequirement"


class UnreachableError(KubetuneError):
    """The Hub, an object store or a cluster did not answer. It may do so later."""

    reason = "Unreachable"
    retry_after = 0
    """The seconds that the server asked us to wait."""


class PeerLostError(KubetuneError):
    """Another process of the run went away. The cause is with that process."""

    reason = "PeerLost"


class CudaError(KubetuneError):
    """CUDA or one of its libraries failed. The log has the traceback of the error that this one was raised from."""

    reason = "CudaError"


class NcclError(KubetuneError):
    """NCCL failed, and did not say that a process had gone. The log has the traceback here too."""

    reason = "NcclError"


class StalledError(KubetuneError):
    """No process of the run has made progress for too long."""

    reason = "Stalled"


class DiskFullError(KubetuneError):
    """A write found no room."""

    reason = "DiskFull"


class FencedError(KubetuneError):
    """A newer attempt has taken over the run directory."""

    reason = "Fenced"


def disk_error(error: BaseException | None) -> KubetuneError | None:
    """Recognise a full or read-only disk by an error's text, which is all that libraries in Rust or C++ keep."""
    while error is not None:
        where = f" at {error.filename}" if isinstance(error, OSError) and error.filename else ""
        for number in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(number) in str(error):
                return DiskFullError(f"the disk is full{where} ({os.strerror(number)}). Make room")
        if os.strerror(errno.EROFS) in str(error):
            return KubetuneError(f"the disk is read-only{where}")
        error = error.__cause__
    return None
