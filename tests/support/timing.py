"""A fake clock that only `make_timed_function` advances, and benchmarks that run on it."""

from random import Random

from evals_workers.timing import PRESETS, Benchmark, timing_report

FAST_PROTOCOL = PRESETS["development"].replace(resamples=50)


class FakeBenchmarkClock:
    def __init__(self):
        self.now_ns = 0

    def __call__(self):
        return self.now_ns

    def make_timed_function(self, duration_us, function=sorted):
        """Wrap `function` so that each call advances the clock by `duration_us`.

        `duration_us` is a number, or a function of the call's first argument.
        """

        def call(*arguments):
            elapsed_us = duration_us(arguments[0]) if callable(duration_us) else duration_us
            self.now_ns += round(1000 * elapsed_us)
            return function(*arguments)

        return call

    def run_benchmark(self, implementations, seed=0, **options):
        defaults = {
            "id": "sort",
            "scales": [8],
            "make_input": lambda scale, seed: Random(seed).sample(range(100), scale),
            "reference": sorted,
            "protocol": FAST_PROTOCOL,
        }
        implementations = {"base": self.make_timed_function(1000), **implementations}
        self.benchmark = Benchmark(
            **defaults | options,
            implementations=implementations,
            baseline=next(iter(implementations)),
        )
        return self.benchmark.run(seed=seed, clock=self)

    def build_report(self, implementations, **options):
        return timing_report(self.run_benchmark(implementations, **options))
