"""What several commands have in common."""

from pathlib import Path

import click

JOB = click.argument("job", type=click.Path(path_type=Path))
SET = click.option(
    "--set", "overrides", multiple=True, metavar="FIELD=VALUE", help="Change a field, such as training.maxSteps=5."
)


def load_trainer() -> None:
    from kubetune_api.errors import KubetuneError
    from kubetune_api.extras import require_extra

    require_extra("trainer", "this command", KubetuneError)
    from kubetune_trainer.telemetry.logs import configure_logging

    configure_logging()
