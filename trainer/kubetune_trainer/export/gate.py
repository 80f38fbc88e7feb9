"""The quality gate: holds a finished run's figures to evaluation.require."""

import logging

from kubetune_api.errors import BelowRequirementError, InputError
from kubetune_api.records import Report
from kubetune_api.spec import Spec

log = logging.getLogger(__name__)


def check_requirements(spec: Spec, report: Report) -> None:
    """Raise if the exported step misses any requirement, on the test split or else on validation."""
    evaluations, misses = report.evaluations or {}, []
    split = "test" if "test" in evaluations else "validation"
    for at, wanted in enumerate(spec.evaluation.require):
        if (value := evaluations.get(split, {}).get(wanted.metric)) is None:
            raise InputError(f"evaluation.require[{at}].metric: the {split} split's rows give no {wanted.metric}")
        if wanted.at_least is not None and not value >= wanted.at_least:
            misses.append(f"{wanted.metric} is {value:.6g}, below {wanted.at_least:g}")
        if wanted.at_most is not None and not value <= wanted.at_most:
            misses.append(f"{wanted.metric} is {value:.6g}, above {wanted.at_most:g}")
    if misses:
        raise BelowRequirementError(
            f"evaluation.require: on the {split} split {', and '.join(misses)}. The export is kept, and not uploaded"
        )
    if spec.evaluation.require:
        log.info("The model meets evaluation.require on the %s split", split)
