"""`kubetune operator`."""

import re

import click


def _parse_namespaces(_context: click.Context, _option: click.Parameter, names: tuple[str, ...]) -> frozenset[str]:
    for name in names:
        if not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
            raise click.BadParameter(f"{name!r} is not the name of a namespace")
    return frozenset(names)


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
    "--namespace",
    "namespaces",
    multiple=True,
    metavar="NAME",
    callback=_parse_namespaces,
    help="Run only the jobs of this namespace. Repeat it for several.  [default: all]",
)
@click.option(
    "--network-policy-from",
    "metrics_readers",
    multiple=True,
    metavar="NAMESPACE",
    callback=_parse_namespaces,
    help="Give each job a NetworkPolicy that lets in only this namespace, and only to read metrics. "
    "Repeat it for several, and include the operator's own.",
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
    namespaces: frozenset[str],
    metrics_readers: frozenset[str],
    poll_seconds: float,
    host: str,
    metrics_port: int,
    health_port: int,
) -> None:
    """Run the FineTuneJobs of a cluster. The Helm chart starts this."""
    from kubetune_api.errors import KubetuneError
    from kubetune_api.extras import require_extra

    require_extra("operator", "this command", KubetuneError)
    from kubetune_operator.main import run
    from kubetune_operator.settings import Settings

    settings = Settings(
        trainer_image=trainer_image,
        service_accounts=frozenset(service_accounts),
        poll_seconds=poll_seconds,
        namespaces=namespaces,
        metrics_readers=metrics_readers,
    )
    run(settings, host=host, metrics_port=metrics_port, health_port=health_port)
