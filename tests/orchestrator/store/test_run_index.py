import pickle
import shutil

import pytest

from evals_orchestrator import Store
from evals_orchestrator.store import run_index
from evals_orchestrator.web.context import DashboardContext


@pytest.fixture
def opened_run_ids(monkeypatch):
    run_ids, open_file = [], run_index.RunFile
    monkeypatch.setattr(
        run_index, "RunFile", lambda path: run_ids.append(path.stem) or open_file(path)
    )
    return run_ids


def list_run_ids():
    return [state.run_id for state in Store().list_states()]


def test_listing_opens_only_changed_files(project, opened_run_ids):
    project.run_suite("a")
    project.run_suite("b")
    assert list_run_ids() == ["b", "a"]
    opened_run_ids.clear()
    project.invoke("runs")
    assert Store().resolve_run_id("latest") == "b"
    assert DashboardContext(Store()).list_runs().states == list(map(Store().read_state, "ba"))
    assert opened_run_ids == []
    project.invoke("resume", "a", "--processes", 1)
    project.run_suite("c")
    Store().remove_run("b")
    assert list_run_ids() == ["c", "a"]
    assert sorted(opened_run_ids) == ["a", "c"]
    assert pickle.loads(pickle.dumps(Store())).list_states() == Store().list_states()


def test_index_never_hides_state_of_files(project):
    project.run_suite("a")
    store = Store()
    for content in "", "[1]", '["0", {}]', '{"a": 1, "b": 2}', "not JSON":
        (store.directory / "index.json").write_text(content)
        assert list_run_ids() == ["a"]
    shutil.copy(store.get_run_path("a"), store.get_run_path("copy"))
    assert store.scan_runs().unreadable_count == 1
    store.get_run_path("a").write_text("not a database, and long enough for that to show")
    assert store.scan_runs() == ([], 2)
