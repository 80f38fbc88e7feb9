"""The command line. Each command imports what it needs only when it runs, so `--help` and `validate` answer at once."""

import sys
from typing import Any

import click

from kubetune.local import export, plan, preview, run, validate
from kubetune.operator import operator


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        from kubetune_api.errors import KubetuneError

        try:
            return super().invoke(ctx)
        except KubetuneError as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(error.exit_code)


@click.group(cls=_Commands, commands=[run, validate, preview, plan, export, operator])
@click.version_option(package_name="kubetune", prog_name="kubetune")
def main() -> None:
    """Fine-tune a language model, here or on Kubernetes, with the same result whatever interrupts the job.

    Exit status: 0 done; 2 the manifest, model or data is wrong; 3 training diverged; 75 interrupted and resumable;
    1 anything else.
    """
