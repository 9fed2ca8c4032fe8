import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from evals_orchestrator.store.run_file import RunFile
from evals_orchestrator.store.writer import SnapshotWriter


def test_overlapping_snapshots_restore_switch_interval(tmp_path):
    first_started, second_started = threading.Event(), threading.Event()
    original_seconds = sys.getswitchinterval()

    def write_snapshot(name, started_event, block):
        def iter_chunks():
            started_event.set()
            block()
            yield from ()

        with RunFile(tmp_path / name, create=True) as file:
            SnapshotWriter(file, lambda case_count: None).add_cases(iter_chunks(), {}, None)

    with ThreadPoolExecutor(1) as executor:
        first_snapshot = executor.submit(
            write_snapshot, "first", first_started, second_started.wait
        )
        first_started.wait()
        write_snapshot("second", second_started, first_snapshot.result)
    assert sys.getswitchinterval() == original_seconds
