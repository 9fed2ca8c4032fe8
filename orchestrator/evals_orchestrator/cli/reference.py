"""The commands that print reference material: `scorers` and `schema`."""

import json
import shutil

import click

from evals_core.errors import InputError, format_suggestion
from evals_core.serialization import to_dict
from evals_orchestrator.cli import options
from evals_orchestrator.suites import reference

_MAX_LINE_WIDTH = 110


@click.command("scorers")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@options.make_format_options("text", "md", "json")
def list_scorers_command(names: tuple[str, ...], format: str) -> None:
    """List the built-in scorers and targets with their options, or explain those named."""
    entries = reference.list_builtin_entries()
    builtin_ids = {entry.id for entry in entries}
    for name in names:
        if name not in builtin_ids:
            raise InputError(f'"{name}" is not a built-in. {format_suggestion(name, builtin_ids)}')
    entries = [entry for entry in entries if entry.id in (names or builtin_ids)]
    width = min(shutil.get_terminal_size((_MAX_LINE_WIDTH, 0)).columns, _MAX_LINE_WIDTH)
    if format == "json":
        click.echo(json.dumps(entries, default=to_dict, indent=2, ensure_ascii=False))
    elif format == "md":
        click.echo(reference.render_builtin_markdown(entries))
    elif names:
        click.echo("\n\n".join(reference.render_builtin_details(entry, width) for entry in entries))
    else:
        click.echo(reference.render_builtin_overview(entries, width))


@click.command("schema")
def print_schema_command() -> None:
    """Print the JSON Schema of suite files, for completion and checking in an editor."""
    click.echo(json.dumps(reference.build_suite_schema(), indent=1))
