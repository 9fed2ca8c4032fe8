"""Celery with manual chunking, timed from the first task to the last result."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import scoring
from celery import Celery, group

app = Celery(broker=os.environ["BENCH_REDIS"], backend=os.environ["BENCH_REDIS"])
app.conf.worker_prefetch_multiplier = 64


@app.task(name="score_chunk")
def score_chunk(jobs):
    return [getattr(scoring, name)(case["output"], case["expected"]) for name, case in jobs]


def measure_jobs(jobs, chunk_size):
    score_chunk.delay([]).get(timeout=120, interval=0.01)
    start_time = time.perf_counter()
    chunk_starts = range(0, len(jobs), chunk_size)
    chunks = group(score_chunk.s(jobs[start : start + chunk_size]) for start in chunk_starts)
    scores = [score for chunk in chunks().get(interval=0.01) for score in chunk]
    with Path("celery.jsonl").open("w") as output_file:
        for (name, case), score in zip(jobs, scores, strict=True):
            row = {"case": case["name"], "scorer": name, "score": score}
            print(json.dumps(row), file=output_file)
    scoring.print_score_totals(scores, time.perf_counter() - start_time)


if __name__ == "__main__":
    options = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
    worker = subprocess.Popen(
        [sys.executable, "-m", "celery", "-q", "-A", "chunked_celery", "worker", "-c2", *options],
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        all_jobs = [(name, case) for case in scoring.load_cases() for name in sys.argv[2:]]
        measure_jobs(all_jobs, 50 if "score_overlap" in sys.argv else 500)
    finally:
        worker.terminate()
        worker.wait()
