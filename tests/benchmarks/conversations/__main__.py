"""Five-turn conversations with a simulated user, beside a bare asyncio client and Inspect.

python -m tests.benchmarks.conversations [--cases 1000] [--latency 1] [--rounds 1] [--no-inspect]

Each conversation makes ten model calls. The bare client runs as many conversations at once as
evalfleet's provider allows: all of them by default, or else `--concurrency`.
"""

import sys
from functools import partial
from pathlib import Path

import click

from evals_core.limits import MAX_CONCURRENCY
from tests.benchmarks.speed.comparison import measure_contenders, start_model_server
from tests.benchmarks.speed.environment import open_benchmark_environment
from tests.benchmarks.speed.peers import prepare_peer_interpreter

TURN_COUNT = 5
DIRECTORY = Path(__file__).parent


@click.command()
@click.option("--cases", "case_count", default=1000)
@click.option("--latency", "latency_seconds", default=1.0)
@click.option("--concurrency", type=int, help="By default, evalfleet finds it at run time.")
@click.option("--rounds", "round_count", default=1)
@click.option("--inspect/--no-inspect", "includes_inspect", default=True)
def main(case_count, latency_seconds, concurrency, round_count, includes_inspect):
    with open_benchmark_environment() as environment, start_model_server(latency_seconds) as url:
        cases = [{"input": {"goal": f"a refund for order {index}"}} for index in range(case_count)]
        cases_path = environment.cli.write_file("cases.jsonl", cases)
        model = {"provider": "main", "model": "mock"}
        options = {
            "assistant": {"use": "chat", "with": model | {"system": "You are a support agent."}},
            "user": model | {"prompt": "You want: {{ input.goal }}"},
            "max_turns": TURN_COUNT,
        }
        suite_path = environment.write_suite(
            "conversations",
            cases_path,
            {"answered": {"use": "regex", "with": {"pattern": "."}}},
            target={"use": "conversation", "with": options},
            providers={"main": {"base_url": url, "concurrency": concurrency or "auto"}},
        )

        def make_contender(interpreter, script_name, *arguments):
            command = interpreter, DIRECTORY / script_name, cases_path, url, TURN_COUNT, *arguments
            return partial(environment.measure_command, *command)

        contenders = {
            "bare asyncio client": make_contender(
                sys.executable, "bare_client.py", concurrency or MAX_CONCURRENCY
            ),
            "evalfleet": partial(environment.measure_evalfleet, "run", "--json", suite_path),
        }
        if includes_inspect:
            interpreter = prepare_peer_interpreter("inspect")
            contenders["inspect"] = make_contender(interpreter, "inspect_runner.py")
        title = f"{case_count:,} conversations, {latency_seconds:g} s a call"
        measure_contenders(environment, title, contenders, round_count)


main()
