"""The commands that work on this machine."""

import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

import click

from kubetune.common import JOB, SET, find_run, load_job, load_trainer, usual_directory

if TYPE_CHECKING:
    from kubetune_api.manifest import Manifest
    from kubetune_api.records import Result
    from kubetune_trainer.storage.rundir import RunDirectory

_OUTPUT = click.option(
    "--output", type=click.Path(path_type=Path), help="The run directory.  [default: runs/NAME/RUN_ID]"
)
_RESULT_FILE = click.option(
    "--result-file",
    type=click.File("w", encoding="utf-8", lazy=False),
    help="For schedulers: also write the result here.",
)


def _parse_attempt(_context: click.Context, _option: click.Parameter, value: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"([\w-]{1,64})\.(\d{1,9})", value, re.ASCII)):
        raise click.BadParameter("expected SERIES.NUMBER, such as nightly.3")
    return match[1], int(match[2])


@click.command()
@JOB
@_OUTPUT
@click.option("--processes", type=click.IntRange(min=1), default=1, show_default=True, help="On GPUs, one for each.")
@SET
@click.option("--overwrite", is_flag=True, help="Replace the run in the run directory. Your own files stay.")
@click.option("--metrics-host", default="127.0.0.1", show_default=True, help="Where metrics are served.")
@click.option(
    "--metrics-port", type=click.IntRange(0, 65535), default=9400, show_default=True, help="0 turns them off."
)
@click.option(
    "--attempt",
    default="local.0",
    metavar="SERIES.NUMBER",
    callback=_parse_attempt,
    help="For schedulers: an attempt never takes over from a higher one of its series.",
)
@_RESULT_FILE
def run(
    job: Path,
    output: Path | None,
    processes: int,
    overrides: tuple[str, ...],
    overwrite: bool,
    metrics_host: str,
    metrics_port: int,
    attempt: tuple[str, int],
    result_file: TextIO | None,
) -> None:
    """Train on this machine. Run again, it resumes."""

    def train(manifest: "Manifest", directory: "RunDirectory") -> "Result":
        from kubetune_trainer.launcher.launch import Options, launch
        from kubetune_trainer.storage.staging import Attempt

        if manifest.spec.suspend:
            click.echo("warning: suspend applies only in a cluster", err=True)
        address = (metrics_host, metrics_port) if metrics_port else None
        return launch(manifest, directory, Options(processes, overwrite, Attempt(*attempt), address))

    _exit_with_result(train, job, overrides, output, result_file)


@click.command()
@JOB
@_OUTPUT
@SET
@click.option("--no-download", is_flag=True, help="Only check that the weights can be downloaded.")
@_RESULT_FILE
def prepare(
    job: Path, output: Path | None, overrides: tuple[str, ...], no_download: bool, result_file: TextIO | None
) -> None:
    """Check a job, tokenise its data and download its model, with no GPU."""

    def check(manifest: "Manifest", directory: "RunDirectory") -> "Result":
        from kubetune_trainer.launcher.prepare import launch_prepare

        return launch_prepare(manifest, directory, download=not no_download)

    _exit_with_result(check, job, overrides, output, result_file)


def _exit_with_result(
    work: "Callable[[Manifest, RunDirectory], Result]",
    job: Path,
    overrides: tuple[str, ...],
    output: Path | None,
    result_file: TextIO | None,
) -> NoReturn:
    """Load the manifest, call a launcher, and report how it ended."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # Held until the launcher can answer it.
    load_trainer()
    from kubetune_api.errors import KubetuneError
    from kubetune_api.records import Report
    from kubetune_api.runid import run_id
    from kubetune_trainer.launcher import outcomes
    from kubetune_trainer.storage.rundir import RunDirectory

    report = Report()
    try:
        manifest = load_job(job, overrides)
        report = Report(run_id=run_id(manifest.spec))
        directory = RunDirectory((output or usual_directory(manifest)).absolute())
        result = work(manifest, directory)
    except (KubetuneError, OSError) as error:
        result = outcomes.failed(report, error)
    if result_file:
        result_file.write(result.to_json())
    click.echo(
        f"{'error' if result.outcome == 'Failed' else result.outcome}: {result.message}", err=bool(result.exit_code)
    )
    if result.exports and not result.exit_code and sys.stderr.isatty():
        folder = shlex.quote(os.path.relpath(directory.root))
        click.echo(f"Next: kubetune generate {folder} PROMPT, or kubetune report {folder}", err=True)
    sys.exit(result.exit_code)


@click.command()
@JOB
@SET
def validate(job: Path, overrides: tuple[str, ...]) -> None:
    """Check a manifest, with no torch and no network."""
    from kubetune_api.manifest import load_manifest
    from kubetune_api.runid import run_id
    from kubetune_api.upstream import is_unresolved

    manifest = load_manifest(job, overrides)
    follows = is_unresolved(manifest.spec) and f"Its run id follows from the model of {manifest.spec.model.from_job}"
    click.echo(f"{manifest.name} is valid. {follows or f'Run id: {run_id(manifest.spec)}'}")


@click.command()
@JOB
@click.option("--rows", type=click.IntRange(min=0), help="How many rows to show.  [default: 3; all with --json]")
@click.option("--json", "as_json", is_flag=True, help="A line for each sequence, with input_ids and labels.")
@SET
def preview(job: Path, rows: int | None, as_json: bool, overrides: tuple[str, ...]) -> None:
    """Show training rows as the model sees them, in file order."""
    manifest = load_job(job, overrides)
    load_trainer()
    from kubetune_trainer.commands.preview import Preview

    if as_json:
        for line in Preview(manifest).json_lines(rows):
            click.echo(line)
    else:
        Preview(manifest).show(3 if rows is None else rows)


@click.command()
@JOB
@click.option("--processes", type=click.IntRange(min=1), help="On each machine.  [default: 1, or as in cluster]")
@click.option(
    "--gpu-memory",
    type=click.FloatRange(1, 2**20),
    metavar="GIB",
    help="Plan for the manifest's cluster section, with GPUs of this size, and not for this machine.",
)
@click.option("--json", "as_json", is_flag=True, help="One object, with sizes in bytes.")
@SET
def plan(job: Path, processes: int | None, gpu_memory: float | None, as_json: bool, overrides: tuple[str, ...]) -> None:
    """Show steps, parameters, memory and disk, loading no weights."""
    manifest = load_job(job, overrides)
    load_trainer()
    from kubetune_trainer.commands.plan import Plan, Target

    made = Plan(manifest, Target(processes, int((gpu_memory or 0) * 2**30)))
    click.echo(json.dumps(made.to_dict()) if as_json else made)


@click.command()
@click.argument("run_directory", metavar="RUN", type=click.Path(path_type=Path))
@click.option("--step", type=int, help="The checkpoint's step.  [default: that of model/, else the newest]")
@click.option("--output", type=click.Path(path_type=Path), required=True, help="A new or empty folder.")
def export(run_directory: Path, step: int | None, output: Path) -> None:
    """Write a merged model from a kept checkpoint."""
    load_trainer()
    from kubetune_trainer.export.run import export_checkpoint
    from kubetune_trainer.storage.rundir import RunDirectory

    step = export_checkpoint(RunDirectory(find_run(run_directory).absolute()), step, output.resolve())
    click.echo(f"The model of step {step} is in {output}")
