"""Benchmarks that validate the outputs of implementations, and then compare their speed."""

from evals_workers.timing.analysis import timing_report
from evals_workers.timing.benchmark import Benchmark
from evals_workers.timing.plan import Function, Stateful, Subprocess, Unsupported
from evals_workers.timing.protocol import PRESETS, InvalidBenchmarkError, TimingProtocol
from evals_workers.timing.records import BenchmarkEnvironment, ObservationRecord

__all__ = [
    "PRESETS",
    "Benchmark",
    "BenchmarkEnvironment",
    "Function",
    "InvalidBenchmarkError",
    "ObservationRecord",
    "Stateful",
    "Subprocess",
    "TimingProtocol",
    "Unsupported",
    "timing_report",
]
