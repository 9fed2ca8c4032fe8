"""`evalfleet bench`: runs a file of benchmarks, or reports on a file of their records."""

import gc
import json
import math
import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from click.exceptions import Exit

from evals_core.errors import InputError, InvalidRunOptionsError, format_suggestion
from evals_core.limits import MAX_CASE_BYTES
from evals_core.text import format_repr
from evals_orchestrator.cli import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_PASSED
from evals_orchestrator.cli.console import print_line
from evals_orchestrator.cli.options import make_format_options, parse_key_value
from evals_orchestrator.files import text_io
from evals_orchestrator.store.output_guard import check_output_path
from evals_workers.processes.commands import run_command
from evals_workers.registry import import_from_directory
from evals_workers.timing import PRESETS, InvalidBenchmarkError, TimingProtocol
from evals_workers.timing.analysis import TimingReport, timing_report
from evals_workers.timing.benchmark import Benchmark, replay_supervised, run_supervised
from evals_workers.timing.protocol import resolve_protocol
from evals_workers.timing.records import (
    Counterexample,
    InvalidRecordsError,
    ReplayCommand,
    TimingRecord,
    encode_record,
    parse_records,
)
from evals_workers.timing.report import RENDERERS_BY_FORMAT

_EVALFLEET_COMMAND = (sys.executable, "-P", "-m", "evals_orchestrator")
_FILE_PATH_TYPE = click.Path(dir_okay=False, path_type=Path)
_BENCHMARK_ONLY_OPTIONS = ("preset", "settings", "only", "seed", "records", "counterexample")
_DEFAULT_GC_THRESHOLD = 2000


@click.command("bench")
@click.argument("file", type=_FILE_PATH_TYPE)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    help="How much to measure. By default, each benchmark's own protocol.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change one setting of the protocol, such as holdout_blocks=10.",
)
@click.option("--only", multiple=True, metavar="ID", help="Run just this benchmark.")
@click.option("--seed", default=0, show_default=True, help="Decides the inputs and the order.")
@click.option("--records", type=_FILE_PATH_TYPE, help="Keep the records here, as JSON Lines.")
@make_format_options(*RENDERERS_BY_FORMAT, with_output_path=True)
@click.option("--replay", is_flag=True, help="Show the commands that repeat recorded failures.")
@click.option("--yes", is_flag=True, help="With --replay, run those commands.")
@click.option("--counterexample", metavar="JSON", help="Check one input, as a replay does.")
def run_benchmarks_command(
    file: Path,
    preset: str | None,
    settings: tuple[str, ...],
    only: tuple[str, ...],
    seed: int,
    records: Path | None,
    format: str,
    output_path: Path | None,
    replay: bool,
    yes: bool,
    counterexample: str | None,
) -> None:
    """Check that implementations agree, then compare their speed.

    FILE is a Python file of benchmarks, or the records of an earlier run. Exits 1 if an
    implementation is invalid or slower, and 5 if nothing could be measured.
    """
    paths = [path.resolve() for path in (file, records, output_path) if path]
    if len(set(paths)) < len(paths):
        raise click.UsageError("FILE, --records and --out must be different files.")
    if records:
        check_output_path(records, "records", [file])
    if output_path:
        check_output_path(output_path, "report", [file])
    if file.suffix != ".py":
        _reject_options(_BENCHMARK_ONLY_OPTIONS, "a .py file of benchmarks")
        report = _read_report(file)
        if replay:
            raise Exit(_replay_failures(report, yes))
        raise Exit(_write_report(report, format, output_path))
    _reject_options(("replay", "yes"), "a file of records, which --records writes")
    overrides = dict(map(_parse_protocol_setting, settings))
    if counterexample:
        raise Exit(_check_counterexample(file, counterexample))

    load_plans = partial(_load_plans, file, only, preset, overrides)
    replay_arguments = ["evalfleet", "bench", text_io.format_path(file), "--counterexample"]
    all_records: list[TimingRecord] = []
    try:
        for benchmark_records in run_supervised(load_plans, seed, file.parent, replay_arguments):
            all_records += benchmark_records
            click.echo(f"measured {benchmark_records[-1].case}", err=True)
        raise Exit(_write_report(timing_report(all_records), format, output_path))
    finally:  # so that an interruption loses only the benchmark that was running
        if records and all_records:
            text_io.write_file_atomically(records, map(encode_record, all_records))


def _reject_options(names: tuple[str, ...], required_file_kind: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(str(option.name))
        if source is ParameterSource.COMMANDLINE and option.name in names:
            raise click.UsageError(f"{option.opts[0]} needs FILE to be {required_file_kind}.")


def _parse_protocol_setting(text: str) -> tuple[str, Any]:
    name, value = parse_key_value("--set", text)
    with suppress(ValueError):
        return name, json.loads(value.lower())
    return name, value


def _load_plans(
    path: Path, ids: Sequence[str], preset: str | None, overrides: dict[str, Any]
) -> list[tuple[Benchmark, TimingProtocol]]:
    """Return each selected benchmark with its protocol. It runs in the timing process."""
    gc.set_threshold(_DEFAULT_GC_THRESHOLD)  # the CLI entry point raised it, which affects times
    benchmarks = _load_benchmarks(path, ids)
    protocols = [resolve_protocol(preset or benchmark.protocol) for benchmark in benchmarks]
    try:
        protocols = [protocol.replace(**overrides) for protocol in protocols]
    except InputError as error:
        raise error.add_location(file="--set") from None
    return list(zip(benchmarks, protocols, strict=True))


def _load_benchmarks(path: Path, ids: Sequence[str]) -> list[Benchmark]:
    """Import `path`, and return its benchmarks with these `ids`, or all if `ids` is empty.

    A benchmark may be a global variable, or a member of a global list, tuple or dict.
    """
    make_error = partial(InvalidBenchmarkError, file=text_io.format_path(path))
    with text_io.translate_file_errors(path):
        path.stat()
    if "." in path.stem:
        raise make_error("cannot be imported with a dot in its name. Rename it.")
    try:
        module = import_from_directory(path.stem, path.absolute().parent)
    except InputError as error:
        raise make_error(error.message) from None
    members = (member for value in vars(module).values() for member in _get_members(value))
    benchmarks = dict.fromkeys(member for member in members if isinstance(member, Benchmark))
    if not benchmarks:
        raise make_error("has no benchmark. Assign one to a variable: sorting = Benchmark(…).")
    id_counts = Counter(benchmark.id for benchmark in benchmarks)
    ((id, count),) = id_counts.most_common(1)
    if count > 1:
        raise make_error(f"{count} benchmarks have the id {format_repr(id)}. Make the ids unique.")
    for id in ids:
        if id not in id_counts:
            suggestion = format_suggestion(id, id_counts)
            raise make_error(f"has no benchmark {format_repr(id)}. {suggestion}")
    return [benchmark for benchmark in benchmarks if not ids or benchmark.id in ids]


def _get_members(value: Any) -> Sequence[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list | tuple) else [value]


def _read_report(path: Path) -> TimingReport:
    try:
        with text_io.translate_file_errors(path), text_io.open_text(path) as file:
            return timing_report(parse_records(iter(lambda: file.readline(MAX_CASE_BYTES), "")))
    except InvalidRecordsError as error:
        raise error.add_location(file=text_io.format_path(path)) from None


def _write_report(report: TimingReport, format: str, output_path: Path | None) -> int:
    """Write `report` and return its exit code. With `output_path`, stdout gets the text format."""
    click.echo(RENDERERS_BY_FORMAT["text" if output_path else format](report), nl=False)
    if output_path:
        text_io.write_file_atomically(output_path, [RENDERERS_BY_FORMAT[format](report)])
    return report.exit_code


def _check_counterexample(path: Path, text: str) -> int:
    """Replay the encoded `Counterexample` in `text`, and return the exit code."""
    from evals_core.validation import validate_as  # deferred for start-up time

    try:
        example = validate_as(Counterexample, vars(Counterexample(*json.loads(text))))
    except ValueError, TypeError, InputError:
        message = "is not the JSON array that a report prints. Copy the whole command."
        raise InvalidRunOptionsError(message, path="--counterexample") from None
    try:
        record = replay_supervised(lambda: _load_benchmarks(path, [example.case])[0], example)
    except InvalidBenchmarkError as error:
        raise error.add_location(file=text_io.format_path(path)) from None
    print_line(f"{example.implementation} is {record.status}: {record.reason}")
    return {"valid": EXIT_PASSED, "invalid": EXIT_FAILED}.get(record.status, EXIT_INCONCLUSIVE)


def _replay_failures(report: TimingReport, is_confirmed: bool) -> int:
    """Print each replay command, run it if `is_confirmed`, and return the exit code."""
    commands = [failure.replay for failure in report.failures if failure.replay]
    exit_codes = set()
    for command in commands:
        print_line(f"{shlex.join(command.arguments)}  # at most {command.timeout_seconds:g} s")
        if is_confirmed:
            exit_codes.add(_run_replay_command(command))
    if not commands:
        click.echo("These records contain no failure to replay.", err=True)
    elif not is_confirmed:
        click.echo("Nothing was run. If you trust these commands, add --yes.", err=True)
    if EXIT_FAILED in exit_codes:
        return EXIT_FAILED
    return EXIT_INCONCLUSIVE if exit_codes - {EXIT_PASSED} else EXIT_PASSED


def _run_replay_command(command: ReplayCommand) -> int | None:
    """Run `command` and return its exit code. Records are untrusted, so it must be `bench`."""
    timeout = command.timeout_seconds
    if command.arguments[:2] != ["evalfleet", "bench"] or not 0 < timeout < math.inf:
        raise InvalidRecordsError("contains a replay command that evalfleet did not write.")
    arguments = [*_EVALFLEET_COMMAND, *command.arguments[1:]]
    process = run_command(arguments, timeout_seconds=timeout, env=os.environ)
    click.echo(process.stderr, nl=False, err=True)
    click.echo(process.stdout.strip() or f"The replay {process.exit_description}.")
    return process.exit_code
