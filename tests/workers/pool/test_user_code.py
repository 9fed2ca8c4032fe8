"""Each process has its own connections, threads and generators, whichever way code reaches it."""

import ctypes.util
import http.client
import random
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from evals_core import Case, Score, Suite, scorer
from evals_orchestrator import load_suite, run

CASE_COUNT = 24
CASES = [Case(f"c{index}", index, output=f"/{index}") for index in range(CASE_COUNT)]
STATEFUL_MODULE = """
    import asyncio, http.client, os, queue, threading, time
    import numpy as np
    from evals_core import Score, scorer

    IMPORTING_PID = os.getpid()
    asyncio.run(asyncio.sleep(0))
    generator = np.random.default_rng()
    requests, replies = queue.Queue(), queue.Queue()
    connection = http.client.HTTPConnection("127.0.0.1", PORT)

    def serve_requests():
        while True:
            connection.request("GET", requests.get())
            replies.put(connection.getresponse().read().decode())

    def fetch_path(path):
        requests.put(path)
        return replies.get(timeout=5)

    threading.Thread(target=serve_requests, daemon=True).start()
    fetch_path("/warm-up")

    def check_output(output):
        time.sleep(0.005)
        is_right = fetch_path(output) == output and os.getpid() == IMPORTING_PID
        return Score(is_right, meta={"draw": generator.random()})

    async def check_output_async(output):
        return check_output(output)

    @scorer(factory=True)
    def make_checker():
        creating_pid = os.getpid()
        return lambda output: creating_pid == os.getpid() and check_output(output)

    class Checker:
        def __call__(self, output, *, check=check_output):
            return check(output)

    checker = Checker()

    def produce_path(input):
        return fetch_path("/path")
"""


def write_suite(cli, module, scorers, **keys):
    cli.write_file("user_state.py", module)
    cli.write_file("cases.jsonl", [{"input": index, "output": f"/{index}"} for index in range(24)])
    return cli.write_file(
        "s.yaml", {"name": "s", "cases": "cases.jsonl", "scorers": scorers, **keys}
    )


def list_scores(stored_run):
    observations = list(stored_run.observations())
    assert [observation.reason for observation in observations if observation.score is None] == []
    return [observation.score for observation in observations]


def count_distinct_draws(stored_run):
    return len({item.meta["draw"] for item in stored_run.observations() if item.meta})


@pytest.mark.parametrize(
    "suite_keys", [{}, {"target": {"use": "user_state:produce_path"}, "concurrency": 1}]
)
def test_suite_file_code_is_imported_by_process_that_calls_it(cli, echo_port, suite_keys):
    names = "check_output", "check_output_async", "make_checker", "checker"
    scorers = {name: f"user_state:{name}" for name in names}
    scorers["composite"] = {"use": "all", "with": {"of": [{"use": "user_state:check_output"}]}}
    path = write_suite(cli, STATEFUL_MODULE.replace("PORT", str(echo_port)), scorers, **suite_keys)
    stored_run = run(load_suite(path), processes=3)
    assert list_scores(stored_run) == [1] * CASE_COUNT * len(scorers)
    draws = [item.meta["draw"] for item in stored_run.observations() if "draw" in (item.meta or {})]
    assert len(set(draws)) == len(draws) >= CASE_COUNT * len(names)


def test_worker_code_is_imported_by_process_that_calls_it(cli, fleet, echo_port):
    scorers = {name: f"user_state:{name}" for name in ("check_output", "check_output_async")}
    path = write_suite(cli, STATEFUL_MODULE.replace("PORT", str(echo_port)), scorers)
    fleet.start_worker(path, concurrency=3)
    stored_run = run(load_suite(path), redis=fleet.url)
    assert list_scores(stored_run) == [1] * 2 * CASE_COUNT
    assert count_distinct_draws(stored_run) == 2 * CASE_COUNT


def test_process_imports_code_as_it_was_when_suite_was_loaded(cli):
    suite = load_suite(write_suite(cli, "def grade(output): return 1", {"g": "user_state:grade"}))
    cli.write_file("user_state.py", "def grade(output): return 0")
    assert list_scores(run(suite)) == [1] * CASE_COUNT


@pytest.mark.parametrize("definition", ["def", "async def"])
def test_import_time_is_not_part_of_timeout(cli, definition):
    module = f"""
        import os, time
        if os.getsid(0) == os.getpid():
            time.sleep(1.5 if {definition != "def"} else 0.5)
        {definition} grade(output): return 1
    """
    path = write_suite(cli, module, {"g": {"use": "user_state:grade", "timeout": 0.25}})
    assert list_scores(run(load_suite(path), processes=1)) == [1] * CASE_COUNT


def test_module_that_cannot_be_imported_twice_still_scores(cli, capfd, monkeypatch):
    monkeypatch.setenv("REGISTERED_NAMES", "")
    module = """
        import os
        if os.environ["REGISTERED_NAMES"]:
            raise ValueError("duplicate name")
        os.environ["REGISTERED_NAMES"] = "grade"
        def grade(output): return 1
    """
    suite = load_suite(write_suite(cli, module, {"g": "user_state:grade"}))
    assert list_scores(run(suite, processes=1)) == [1] * CASE_COUNT
    assert "cannot be loaded again in its process (ValueError: duplicate" in capfd.readouterr().err


def test_closure_reconnects_and_leaves_parent_connection_intact(echo_port):
    connection = http.client.HTTPConnection("127.0.0.1", echo_port)

    def fetch_path(path):
        connection.request("GET", path)
        return connection.getresponse().read().decode()

    def check_output(output):
        time.sleep(0.005)
        try:
            fetch_path("/")
        except ConnectionError:
            connection.close()
        return fetch_path(output) == output and connection.sock.getsockname() != parent_address

    fetch_path("/warm-up")
    parent_address = connection.sock.getsockname()
    assert list_scores(run(Suite("s", CASES, [check_output]), processes=3)) == [1] * CASE_COUNT
    assert (fetch_path("/after"), connection.sock.getsockname()) == ("/after", parent_address)
    connection.close()


def test_closure_cannot_use_pipes_of_parent_subprocess():
    with subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:

        def check_output(output):
            cat.stdin.write(f"{output}\n".encode())
            return cat.stdout.readline().decode().strip() == output

        report = run(Suite("s", CASES, [check_output])).report()
        assert check_output("parent")
    assert report.counts.scores == 0
    assert all("BrokenPipeError" in observation.reason for observation in report.inconclusive)


def test_closure_keeps_sending_datagrams_from_its_own_socket():
    with socket.socket(type=socket.SOCK_DGRAM) as server, socket.socket(type=server.type) as client:
        server.bind(("127.0.0.1", 0))
        client.connect(server.getsockname())
        run(Suite("s", CASES[:1], [lambda output: client.send(b"metric") > 0]))
        data, sender_address = server.recvfrom(64, socket.MSG_DONTWAIT)
        assert data == b"metric"
        assert sender_address != client.getsockname()


def test_closure_has_its_own_file_offset_and_pool_threads(tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes(range(CASE_COUNT)))
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(2) as executor:
        executor.submit(int).result()

        def read_byte(input):
            file.seek(input)
            executor.submit(time.sleep, 0.005).result(timeout=5)
            return file.read(1) == bytes([input])

        assert list_scores(run(Suite("s", CASES, [read_byte]), processes=3)) == [1] * CASE_COUNT


@pytest.mark.parametrize("generator", [random.Random(), np.random.default_rng(), np.random])
def test_closure_draws_differ_between_processes(generator):
    def draw_number(output):
        time.sleep(0.005)
        return Score(1, meta={"draw": generator.random()})

    assert count_distinct_draws(run(Suite("s", CASES, [draw_number]), processes=3)) == CASE_COUNT


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="GNU OpenMP is not installed")
def test_openmp_threads_of_parent_do_not_block_process():
    openmp = ctypes.CDLL(ctypes.util.find_library("gomp"))

    def run_parallel_region(output):
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, 2, 0)
        return 1

    run_parallel_region("warm-up")
    suite = Suite("s", CASES[:1], [scorer(run_parallel_region, timeout=3)])
    assert list_scores(run(suite)) == [1]


def test_default_socket_timeout_does_not_end_idle_process():
    socket.setdefaulttimeout(0.01)
    try:
        slow_scorer = scorer(lambda input: time.sleep(0.03) or 1, id="slow")
        assert list_scores(run(Suite("s", CASES[:3], [slow_scorer]))) == [1] * 3
    finally:
        socket.setdefaulttimeout(None)
