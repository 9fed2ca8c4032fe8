"""The images of a run's snapshot. Each is stored once, under its reference."""

from evals_core.images import ImageLoaders
from evals_orchestrator.store.run_file import RunFile


def add_images(file: RunFile, loaders: ImageLoaders) -> None:
    """Load and store, one at a time, the images that `file` does not have yet."""
    for reference, load_content in loaders.items():
        if not file.database.fetch_value("SELECT 1 FROM images WHERE reference = ?", reference):
            file.insert_with_digest("images", reference, load_content())


def has_images(file: RunFile) -> bool:
    sql = "SELECT 1 FROM images LIMIT 1"
    return file.has_table("images") and bool(file.database.fetch_value(sql))


def read_image(file: RunFile, reference: str) -> bytes | None:
    """Return the content of the image `reference`, or None if `file` has no such image."""
    sql = "SELECT data FROM images WHERE reference = ?"
    return file.database.fetch_value(sql, reference) if file.has_table("images") else None
