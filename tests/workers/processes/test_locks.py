import fcntl
from concurrent.futures import ThreadPoolExecutor

import pytest

from evals_core.errors import EvalError
from evals_workers.processes.locks import acquire_file_lock, is_file_locked, wait_for_lock


def test_acquire_file_lock_excludes_second_owner(tmp_path):
    path = tmp_path / "run.lock"
    with acquire_file_lock(path, EvalError("first")):
        assert is_file_locked(path)
        with pytest.raises(EvalError, match="busy"), acquire_file_lock(path, EvalError("busy")):
            pass
    assert not path.exists()
    assert not is_file_locked(path)


def test_probe_ignores_concurrent_probe(tmp_path):
    path = tmp_path / "run.lock"
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        assert not is_file_locked(path)


def test_wait_for_lock_blocks_until_directory_is_unlocked(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with wait_for_lock(tmp_path):
            second_lock = pool.submit(wait_for_lock, tmp_path)
            with pytest.raises(TimeoutError):
                second_lock.result(0.1)
        second_lock.result(30).close()


def test_wait_for_lock_creates_file_only_on_request(tmp_path):
    path = tmp_path / "host.lock"
    with pytest.raises(FileNotFoundError):
        wait_for_lock(path)
    with wait_for_lock(path, create=True):
        assert is_file_locked(path)
    assert not is_file_locked(path)
    assert path.stat().st_mode & 0o777 == 0o444
