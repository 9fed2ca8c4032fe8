"""Time and memory of runs with 200 KB images: `python -m tests.benchmarks.images [CASES...]`.

Each case is sent to a `chat` target on loopback. Memory is the peak of the largest process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.images import make_image
from tests.support.model_server import MockModelServer
from tests.support.processes import EVALFLEET_COMMAND

MODES = {"local": [], "workers": ["--workers", "1"]}


def write_suite(directory, case_count, image_count, provider, execute):
    """Write JPEGs that differ only in a comment, so that they are distinct and quick to make."""
    image = make_image(image_format="jpeg", side=576)
    for index in range(image_count):
        comment = b"\xff\xfe\x00\x0a" + index.to_bytes(8)
        (directory / f"{index}.jpg").write_bytes(image[:2] + comment + image[2:])
    rows = ({"input": f"{index % image_count}.jpg", "expected": "a"} for index in range(case_count))
    (directory / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    suite = {
        "name": "images",
        "cases": {"file": "cases.jsonl", "images": ["input"]},
        "target": {"use": "chat", "with": {"provider": "main", "model": "m"}},
        "scorers": {"right": "exact"},
        "providers": {"main": provider},
    }
    (directory / "suite.yaml").write_text(json.dumps(suite | execute))


def measure_run(server, mode, case_count, image_count):
    with tempfile.TemporaryDirectory() as name:
        directory, execute = Path(name), {"execute": "workers"} if MODES[mode] else {}
        write_suite(directory, case_count, image_count, server.build_provider_config(), execute)
        started_at = time.monotonic()
        command = [*EVALFLEET_COMMAND, "run", "suite.yaml", "--run-id", "r1", *MODES[mode]]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        file_bytes = (directory / ".evalfleet/runs/r1.sqlite").stat().st_size
        print(
            f"{mode:8}{case_count:7,} cases{image_count:7,} images"
            f"{time.monotonic() - started_at:7.1f} s{usage.ru_utime + usage.ru_stime:7.1f} s of CPU"
            f"{usage.ru_maxrss / 1024:6.0f} MB peak{file_bytes / 1e6:8.1f} MB stored",
            flush=True,
        )


def main(case_counts):
    with MockModelServer(lambda _: server.requests.clear() or "a") as server:
        for mode in MODES:
            for case_count in case_counts:
                measure_run(server, mode, case_count, case_count)
            measure_run(server, mode, case_counts[-1], 1)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [1000, 10_000])
