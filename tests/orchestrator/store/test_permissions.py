import stat
from pathlib import Path


def list_public_paths(directory):
    return [path for path in (directory, *directory.rglob("*")) if path.stat().st_mode & 0o077]


def test_new_and_existing_stores_are_private(project):
    store_directory = Path(".evalfleet")
    project.write_file("nightly.yaml", {"name": "nightly", "suites": ["suite.yaml"]})
    project.invoke("campaign", "run", "nightly.yaml", "--processes", 1)
    project.invoke("baseline", "-o", "baseline.json")
    assert list_public_paths(store_directory) == []
    for path in store_directory, *store_directory.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    project.run_suite("second")
    assert list_public_paths(store_directory) == []
    assert stat.S_IMODE((store_directory / "runs/second.sqlite").stat().st_mode) == 0o600


def test_store_in_shared_directory_restricts_only_its_own_files(project):
    notes_path = project.write_file("shared/notes.txt", "for everyone")
    notes_path.chmod(0o644)
    notes_path.parent.chmod(0o755)
    project.run_suite("first", "--store", "shared")
    assert list_public_paths(notes_path.parent) == [notes_path.parent, notes_path]
