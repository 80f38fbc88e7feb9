"""`kubetune operator`."""

import click


@click.command(context_settings={"show_default": True})
@click.option("--trainer-image", required=True, metavar="IMAGE", help="The image of jobs that set no cluster.image.")
@click.option(
    "--service-account",
    "service_accounts",
    multiple=True,
    metavar="NAME",
    help="A ServiceAccount that jobs may name. Repeat it for several.",
)
@click.option(
    "--poll-seconds",
    type=click.FloatRange(0.1, 3600),
    default=10,
    help="How often a running job's progress is copied into its status.",
)
@click.option("--host", default="127.0.0.1", help="The address on which to serve metrics and health.")
@click.option("--metrics-port", type=click.IntRange(1, 65535), default=9401, help="The port of /metrics.")
@click.option("--health-port", type=click.IntRange(1, 65535), default=9402, help="The port of /healthz.")
def operator(
    trainer_image: str,
    service_accounts: tuple[str, ...],
    poll_seconds: float,
    host: str,
    metrics_port: int,
    health_port: int,
) -> None:
    """Run the FineTuneJobs of a cluster. The Helm chart starts this."""
    try:
        from kubetune_operator.main import run
        from kubetune_operator.settings import Settings
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"{error.name} is missing. In the checkout, run: pip install '.[operator]'"
        ) from None

    settings = Settings(
        trainer_image=trainer_image, service_accounts=frozenset(service_accounts), poll_seconds=poll_seconds
    )
    run(settings, host=host, metrics_port=metrics_port, health_port=health_port)
