"""`kubetune runs`: one table of the runs on some volumes."""

import json
from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from kubetune.cluster.differences import as_settings, differing_fields
from kubetune.cluster.inventory import Inventory
from kubetune.cluster.kubectl import Kubectl
from kubetune.cluster.screen import as_figures, print_table, say
from kubetune.cluster.workspaces import find_workspaces, require_all_read, survey
from kubetune_api.text import printable


def list_runs(kubectl: Kubectl, name: str | None, claim: str | None, image: str | None, *, as_json: bool) -> None:
    workspaces = find_workspaces(kubectl, name, claim, image)
    found = survey(workspaces)
    summary = summarise({workspace.name: inventory for workspace, inventory in found}, name)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)
    require_all_read(workspaces, found)


def summarise(by_claim: Mapping[str, Inventory], job_name: str | None) -> dict[str, Any]:
    """Build what --json prints."""
    runs = [(claim, run) for claim, one in by_claim.items() for run in one.runs if job_name in (None, run.job_name)]
    return {
        "runs": [
            {
                "claim": claim,
                "job": run.job_name,
                "runId": run.run_id,
                "state": run.state,
                "damage": run.damage,
                "exports": list(run.exports),
                "bytes": run.size,
                "checkpointBytes": sum(run.saved.values()),
                "evaluations": run.evaluations,
                "differences": fields,
            }
            for (claim, run), fields in zip(runs, differing_fields([run.spec for _, run in runs]), strict=True)
        ],
        "claims": [
            {"name": claim, "runBytes": sum(run.size for run in one.runs)} | one.usage
            for claim, one in by_claim.items()
        ],
    }


def print_summary(summary: dict[str, Any]) -> None:
    if not summary["runs"]:
        say("There are no runs")
    else:
        print_table([_row(run, with_claim=len(summary["claims"]) > 1) for run in summary["runs"]])
        print()
    for run in summary["runs"]:
        if run["state"] == "Damaged":
            print(printable(f"{run['job']}/{run['runId']}: {run['damage']}"))
    for claim in summary["claims"]:
        sizes = {key: decimal(size) for key, size in claim.items() if key != "name"}
        other = claim["capacityBytes"] - sum(claim[f"{key}Bytes"] for key in ("run", "cache", "upload", "free"))
        print(
            f"Claim {claim['name']}: runs {sizes['runBytes']}, caches {sizes['cacheBytes']}, "
            f"uploads {sizes['uploadBytes']}, other {decimal(max(0, other))}; "
            f"{sizes['freeBytes']} of {sizes['capacityBytes']} free"
        )


def _row(run: dict[str, Any], *, with_claim: bool) -> dict[str, str]:
    return {
        "CLAIM": run["claim"] if with_claim else "",
        "JOB": run["job"],
        "RUN ID": run["runId"],
        "STATE": run["state"],
        "EXPORTS": ", ".join(run["exports"]),
        "SIZE": decimal(run["bytes"]),
        "VALIDATION": as_figures(run["evaluations"].get("validation", {})),
        "TEST": as_figures(run["evaluations"].get("test", {})),
        "DIFFERENCES": as_settings(run["differences"]),
    }
