"""The commands that look at what a run made."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from kubetune.common import find_run, load_trainer, set_option

_MODEL = click.argument("model")
_TEMPERATURE = click.option(
    "--temperature", type=click.FloatRange(0, 100), default=0, show_default=True, help="0 takes the likeliest token."
)
_SOURCE = "a path, a glob or a URL, or a source as a manifest writes one, such as '{path: rows.csv, maxRows: 100}'"
_SEEDS = click.IntRange(0, 2**63)


def _find_model(name: str) -> str:
    """Resolve a manifest or a folder of one run. A name that is no path stays as it is, for the Hub."""
    return str(find_run(path)) if (path := Path(name)).exists() else name


@click.command(context_settings={"show_default": True})
@_MODEL
@click.argument("prompt")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--instruction", metavar="TEXT", help="In place of the job's data.instruction.")
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An image to go before the prompt. Repeat it for several.",
)
@click.option("--raw", is_flag=True, help="Continue the text, with no template. A pretrained model always does.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=256, help="The longest reply.")
@_TEMPERATURE
@click.option("--seed", type=_SEEDS, help="For the same reply each time at a temperature above 0.")
@set_option("data.chatTemplateKwargs.enable_thinking=false")
def generate(model: str, prompt: str, **options: Any) -> None:
    """Try a model, with the template that it was trained on.

    MODEL is a run, which may be unfinished, a model or adapter folder, or a Hub id. With - as PROMPT, it is read from
    standard input. A classifier answers with its likeliest labels.
    """
    load_trainer()
    from kubetune_api.text import printable
    from kubetune_trainer.commands.generate import Request, answer

    prompt = sys.stdin.read().removesuffix("\n") if prompt == "-" else prompt
    with redirect_stdout(sys.stderr):  # Some libraries log there.
        reply = answer(_find_model(model), Request(prompt, **options))
    click.echo(printable(reply) if sys.stdout.isatty() else reply, color=True)


@click.command()
@_MODEL
@click.option("--data", "source", metavar="FILE", help=f"The rows: {_SOURCE}.  [default: the job's held-out rows]")
@click.option(
    "--split", type=click.Choice(["validation", "test"]), help="Which of the job's.  [default: test, if it has one]"
)
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="TYPE",
    help="exactMatch, contains, numericMatch, jsonMatch, toolCall, chrf, regex=PATTERN or python=FILE.py:FUNCTION. "
    "Repeat it for several.  [default: the job's metrics and rewards]",
)
@click.option("--base", "with_base", is_flag=True, help="Compare with the model that training started from.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), help="The longest reply.  [default: as in the job]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@set_option("data.columns.prompt=question")
def evaluate(model: str, as_json: bool, **options: Any) -> None:
    """Measure a model's loss and metrics on held-out rows.

    MODEL is a run, a model or adapter folder, or a Hub id. With --base, each difference has a 95% confidence interval.
    """
    load_trainer()
    from kubetune_trainer.commands import evaluate as command

    with redirect_stdout(sys.stderr):
        results = command.evaluate(_find_model(model), command.Request(**options))
    click.echo(results.to_json() if as_json else results.table())


@click.command(
    help=f"""Write each row of a file with the model's prediction.

MODEL is a run, a model or adapter folder, or a Hub id. FILE is {_SOURCE}. Run again, it goes on after the last row that
it wrote."""
)
@_MODEL
@click.argument("source", metavar="FILE")
@click.option(
    "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The JSONL file to write."
)
@click.option("--max-new-tokens", type=click.IntRange(min=1), help="The longest reply.  [default: 256, or the job's]")
@_TEMPERATURE
@click.option("--seed", type=_SEEDS, default=0, show_default=True, help="Of the draws at a temperature above 0.")
@click.option("--overwrite", is_flag=True, help="Replace the output, and start from the first row.")
@set_option("data.columns.prompt=question")
def predict(model: str, **options: Any) -> None:
    load_trainer()
    from kubetune_trainer.commands import predict as command

    with redirect_stdout(sys.stderr):
        rows = command.predict(_find_model(model), command.Request(**options))
    click.echo(f"{rows:,} rows are in {options['output']}")


@click.command()
@click.argument("run_directories", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write.  [default: RUN/report.html; of several runs, report.html]",
)
def report(run_directories: tuple[Path, ...], output: Path | None) -> None:
    """Write one HTML file of curves, merges, restarts and samples.

    Given several runs, it compares them.
    """
    from kubetune.report import render
    from kubetune_api.errors import InputError

    runs = list(map(find_run, run_directories))
    page = render(runs)
    output = output or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}. Choose another --output") from None
    click.echo(f"The report is in {output}")
