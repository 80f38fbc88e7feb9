"""One HTML file about one run or several. It has no script and loads nothing, so it is safe to open and to send."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from kubetune.report import charts
from kubetune.report.runs import headline_figures, read_runs, settings_of
from kubetune_api.text import printable


def render(paths: Sequence[Path]) -> str:
    runs = read_runs(paths)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": charts.figure, "printable": printable, "words": charts.words}
    page = environment.get_template("page.html")
    return page.render(
        runs=runs,
        headlines=headline_figures(runs),
        settings=settings_of(runs),
        charts=charts.charts_of(runs),
        frame=charts.FRAME,
    )
