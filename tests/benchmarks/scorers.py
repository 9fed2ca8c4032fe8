"""Measure each built-in scorer's CPU time on 100,000 typical cases and pathological 1 MB outputs.

    python -m tests.benchmarks.scorers [CASES] [SCORER...]

Half of the cases do not match, so the time includes formatting reasons. The exit code is 1 if a
scorer's time is superlinear in the length of its input. Scorers that start a process or call a
service are measured in wall time, on fewer cases.
"""

import asyncio
import json
import random
import sys
from contextlib import suppress
from pathlib import Path
from time import perf_counter, process_time

from aiohttp import web

from evals_workers.registry import resolve_scorer

DISTINCT_CASE_COUNT = 2000
# For an input four times as long, a larger time ratio is closer to quadratic than to linear.
MAX_GROWTH_RATIO = 9
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
    "required": ["name", "age"],
}
# A pathological output repeats one of these.
FRAGMENTS = ["9", "1,", "-", "a ", "\n", "\\frac{", "answer is ", "A, ", "```\n", "[", "é.", "1^"]
FRAGMENTS += ["\\boxed{", '{"a":', "<function=f><parameter=a>", "<think>", "答案是", "(1, "]

rng = random.Random(0)
WORDS = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(500)]


def make_sentence(word_count=30):
    return " ".join(rng.choices(WORDS, k=word_count)).capitalize() + "."


def make_text_pair(is_match):
    text = make_sentence()
    return text if is_match else f"{text[:80]} {make_sentence(15)}", text


def make_number_pair(is_match):
    total = rng.randrange(10**6)
    actual_total = total if is_match else total + 1
    return f"{make_sentence(60)} 12 * 7 = 84. So it costs **${actual_total:,}**.", str(total)


def make_math_pair(is_match):
    numerator, denominator = rng.randrange(1, 999), rng.randrange(2, 999)
    answer = rf"\frac{{{numerator if is_match else numerator + 1}}}{{{denominator}}}"
    return (
        rf"{make_sentence(60)} So $\boxed{{{answer}}}$.",
        rf"\dfrac{{{numerator}}}{{{denominator}}}",
    )


def make_choice_pair(is_match):
    return f"{make_sentence(60)} So the answer is ({'B' if is_match else 'C'}).", "B"


def make_record_pair(is_match):
    record = {
        "name": make_sentence(2),
        "age": rng.randrange(99),
        "home": {"town": make_sentence(1)},
    }
    return json.dumps(record if is_match else {**record, "age": "old"}), record


def make_tool_call_pair(is_match):
    call = {"name": "search", "arguments": {"query": make_sentence(5)}}
    actual_call = {"name": "search", "arguments": json.dumps(call["arguments"] if is_match else {})}
    tool_calls = [{"type": "function", "function": actual_call}]
    return {"role": "assistant", "tool_calls": tool_calls}, [call]


def make_ranking_pair(is_match):
    ranking = rng.sample(WORDS, 20)
    return ranking, ranking[:3] if is_match else rng.sample(WORDS, 3)


RANKING_SCORERS = ["precision_at_k", "recall_at_k", "mrr", "ndcg"]
COMPOSITE_OPTIONS = {"of": ["exact", "contains"]}
WORKLOADS = {
    **dict.fromkeys(["exact", "contains", "normalized", "edit_similarity"], (make_text_pair, {})),
    **dict.fromkeys(["token_f1", "rouge", "bleu", "chrf"], (make_text_pair, {})),
    "regex": (make_number_pair, {"pattern": r"\$[\d,]+0\b"}),
    "length": (make_text_pair, {"max": 180}),
    "latency": (make_text_pair, {"max_ms": 500}),
    "number": (make_number_pair, {}),
    "math": (make_math_pair, {}),
    "choice": (make_choice_pair, {}),
    "valid_json": (make_record_pair, {}),
    "json_schema": (make_record_pair, {"schema": SCHEMA}),
    "json_fields": (make_record_pair, {}),
    "tool_calls": (make_tool_call_pair, {}),
    **dict.fromkeys(RANKING_SCORERS, (make_ranking_pair, {"k": 10})),
    **dict.fromkeys(["all", "any", "weighted"], (make_text_pair, COMPOSITE_OPTIONS)),
    "not": (make_text_pair, {"of": "exact"}),
}


def measure_cpu_seconds(prepared, pairs, round_count=1):
    cases = [
        {"output": output, "expected": expected, "latency_ms": rng.random() * 1000}
        for output, expected in pairs
    ]
    rows = [[case.get(field) for field in prepared.parameter_names] for case in cases]
    start_time = process_time()
    for row in rows * round_count:
        with suppress(ValueError):  # JSON that exceeds the nesting limit
            prepared.function(*row)
    return process_time() - start_time


def measure_subprocess_scorer(name, options, arguments, call_count):
    scorer = resolve_scorer(name, options, Path.cwd())
    scorer(*arguments)
    start_time = perf_counter()
    for _ in range(call_count):
        scorer(*arguments)
    return (perf_counter() - start_time) / call_count


async def measure_http_scorer(call_count, concurrency=16):
    """Return the wall seconds per call, including those of the in-process HTTP server."""

    async def handle_request(request):
        await request.read()
        return web.json_response({"score": 1})

    async def send_requests():
        for _ in range(call_count // concurrency):
            await scorer(*make_text_pair(is_match=True))

    runner = web.ServerRunner(web.Server(handle_request))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    scorer = resolve_scorer("http", {"url": url}, Path.cwd())
    start_time = perf_counter()
    await asyncio.gather(*(send_requests() for _ in range(concurrency)))
    elapsed_seconds = perf_counter() - start_time
    await runner.cleanup()
    return elapsed_seconds / call_count


def measure_external_scorers():
    command_options = {"run": ["sed", "s/.*/1/"], "send": ["output"]}
    code_arguments = "def one(): return 1", "", "assert one() == 1"
    yield "python_tests", measure_subprocess_scorer("python_tests", {}, code_arguments, 100)
    yield "command", measure_subprocess_scorer("command", command_options, [[make_sentence()]], 500)
    batch_seconds = measure_subprocess_scorer(
        "command", command_options, [[make_sentence()] * 1000], 100
    )
    yield "  batch of 1,000", batch_seconds / 1000
    yield "http", asyncio.run(measure_http_scorer(16_000))


def main(case_count=100_000, *scorer_names):
    print(f"{'scorer':16} {'µs a case':>10} {'s for 1 MB':>11}  growth  worst output")
    is_linear = True
    for name in scorer_names or WORKLOADS:
        make_pair, options = WORKLOADS[name]
        prepared = resolve_scorer(name, options, Path.cwd()).prepared
        pairs = [make_pair(is_match=index % 2) for index in range(DISTINCT_CASE_COUNT)]
        measure_cpu_seconds(prepared, pairs[:2])  # warm up lazy imports
        round_count = max(int(case_count) // DISTINCT_CASE_COUNT, 1)
        total_seconds = measure_cpu_seconds(prepared, pairs, round_count)
        case_seconds = total_seconds / round_count / DISTINCT_CASE_COUNT

        def measure_repetition(fragment, length, prepared=prepared, expected=pairs[0][1]):
            return measure_cpu_seconds(prepared, [(fragment * (length // len(fragment)), expected)])

        worst_seconds, fragment = max(
            (measure_repetition(fragment, 10**6), fragment) for fragment in FRAGMENTS
        )
        growth_ratio = worst_seconds / max(measure_repetition(fragment, 250_000), 0.01)
        is_linear &= growth_ratio < MAX_GROWTH_RATIO
        columns = f"{case_seconds * 1e6:10.1f} {worst_seconds:11.2f} {growth_ratio:7.1f}"
        print(f"{name:16} {columns}  {fragment!r}…", flush=True)
    for name, case_seconds in () if scorer_names else measure_external_scorers():
        print(f"{name:16} {case_seconds * 1e6:10.1f}", flush=True)
    return 0 if is_linear else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
