"""The commands that set up an editor and a shell."""

import click
from click.shell_completion import get_completion_class


@click.command()
def schema() -> None:
    """Print the JSON Schema of a manifest, for an editor."""
    from kubetune_api.schema import editor_schema

    click.echo(editor_schema(), nl=False)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes kubetune in a shell.

    \b
    In ~/.bashrc:   eval "$(kubetune completion bash)"
    In ~/.zshrc:    eval "$(kubetune completion zsh)"
    In config.fish: kubetune completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "kubetune", "_KUBETUNE_COMPLETE").source())
