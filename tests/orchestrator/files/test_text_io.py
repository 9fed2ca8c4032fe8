import pytest

from evals_orchestrator.files.text_io import write_file_atomically


def test_interrupted_write_leaves_only_original_file(tmp_path):
    def iter_chunks():
        yield "half"
        raise KeyboardInterrupt

    (tmp_path / "b.json").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_file_atomically(tmp_path / "b.json", iter_chunks())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_atomic_write_preserves_symlink_and_mode(tmp_path):
    real_path, link_path = tmp_path / "real", tmp_path / "link"
    real_path.touch(0o600)
    link_path.symlink_to(real_path)
    write_file_atomically(link_path, ["new"])
    mode = real_path.stat().st_mode & 0o777
    assert (link_path.is_symlink(), real_path.read_text(), mode) == (True, "new", 0o600)
