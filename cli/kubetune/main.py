"""The command line. Each command imports what it needs only when it runs, so `--help` and `validate` answer at once."""

import sys
from typing import Any

import click

from kubetune.cluster import fetch, runs, submit, watch
from kubetune.editors import completion, schema
from kubetune.local import export, plan, prepare, preview, run, validate
from kubetune.operator import operator
from kubetune.results import evaluate, generate, predict, report

_IN_ORDER_OF_USE = [
    validate,
    preview,
    plan,
    prepare,
    run,
    generate,
    evaluate,
    predict,
    report,
    export,
    submit,
    watch,
    fetch,
    runs,
    schema,
    completion,
]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        from kubetune_api.errors import KubetuneError, disk_error
        from kubetune_api.text import fit_to_show

        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if error.ctx and {"job", "overrides"} <= {parameter.name for parameter in error.ctx.command.params}:
                advice = "A field is changed with --set, as in --set training.epochs=3."
                raise click.UsageError(f"{error.format_message()}\n{advice}", error.ctx) from None
            raise
        except Exception as error:
            if not (known := error if isinstance(error, KubetuneError) else disk_error(error)):
                raise
            click.echo(f"error: {fit_to_show(str(known))}", err=True)
            sys.exit(known.exit_code)


@click.group(
    cls=_Commands, commands=[*_IN_ORDER_OF_USE, operator], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="kubetune", prog_name="kubetune")
def main() -> None:
    """Fine-tune a language model, here or on Kubernetes, with the same result whatever interrupts the job.

    Exit status: 0 done; 2 the manifest, model or data is wrong; 3 training diverged; 4 the model misses
    evaluation.require; 75 interrupted and resumable; 1 anything else.
    """


def kubectl_plugin() -> None:
    """Run as `kubectl tune`, which is how kubectl runs a program named kubectl-tune."""
    main(prog_name="kubectl tune")
