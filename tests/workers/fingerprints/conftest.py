import sys
from itertools import count
from textwrap import dedent

import pytest

from evals_workers.fingerprints import take_snapshot
from evals_workers.registry import resolve_scorer


@pytest.fixture
def write_project(tmp_path, monkeypatch):
    """Return a function that writes files to a new directory, and returns that directory."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    directories = (tmp_path / f"project{index}" for index in count())

    def write_files(files):
        directory = next(directories)
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(dedent(text))
        return directory

    return write_files


@pytest.fixture
def load_snapshot(write_project):
    """Return a function that writes a project, and returns the snapshot of a scorer in it."""

    def load(files, use="checks:grade", **config):
        return take_snapshot(resolve_scorer(use, config, write_project(files)))

    return load


def replace_text(files, old_text, new_text):
    """Return `files` with `old_text`, which must occur in them, replaced."""
    assert any(old_text in text for text in files.values())
    return {name: text.replace(old_text, new_text) for name, text in files.items()}
