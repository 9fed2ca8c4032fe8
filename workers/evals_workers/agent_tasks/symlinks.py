"""The targets of symlinks in a copy of a workspace, which must never lead to the original."""

import os
from pathlib import Path


def resolve_symlink_target(source: Path, root: Path, path: str, target: Path) -> Path:
    """Return the target for the link at `path` in the copy `root`, given its `target` in `source`.

    `source` and `root` must be real paths.
    """
    parent = Path(path).parent
    real_target = Path(os.path.realpath(source / parent / target))
    if real_target.is_relative_to(source):
        leaves_source = os.path.normpath(parent / target).startswith(("/", "../"))
        return Path(os.path.relpath(real_target, source / parent)) if leaves_source else target
    if source.is_relative_to(real_target):
        return _mirror_ancestor(real_target, source, root)
    return real_target


def _mirror_ancestor(ancestor: Path, source: Path, root: Path) -> Path:
    """Return a directory of links to the entries of `ancestor`, with `root` for `source`."""
    mirror = root.with_name(f"ancestor-{len(ancestor.parts)}")
    if not mirror.exists():
        mirror.mkdir()
        child = ancestor / source.relative_to(ancestor).parts[0]
        for entry in ancestor.iterdir():
            if entry != child:
                (mirror / entry.name).symlink_to(entry)
        child_target = root if child == source else _mirror_ancestor(child, source, root)
        (mirror / child.name).symlink_to(child_target)
    return mirror
