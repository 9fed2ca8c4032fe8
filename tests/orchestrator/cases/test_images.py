"""The loading of `cases.images`: references, validation, confinement and limits."""

import json
import os
from hashlib import sha256
from io import BytesIO

import pytest
from PIL import Image

from evals_core.cases import decode_case_chunk, read_chunks
from evals_core.errors import InvalidSuiteError
from evals_orchestrator.cases import images, read_cases
from tests.support.images import make_data_url, make_image

PNG = make_image()
PNG_REFERENCE = f"evalfleet-image:{sha256(PNG).hexdigest()}.png"


@pytest.fixture
def load_chunks(working_directory):
    """Return a function that reads `inputs` from data/cases.jsonl, beside data/a.png."""
    (working_directory / "data").mkdir()
    (working_directory / "data/a.png").write_bytes(PNG)

    def load(*inputs, limit=None, images="input.photo", **settings):
        lines = [json.dumps({"input": value}) for value in inputs]
        (working_directory / "data/cases.jsonl").write_text("\n".join(lines))
        return list(read_chunks(read_cases("data/cases.jsonl", images=images, **settings), limit))

    return load


def read_error(load_chunks, *inputs, **settings):
    with pytest.raises(InvalidSuiteError) as error:
        load_chunks(*inputs, **settings)
    return str(error.value)


def test_only_declared_fields_become_references(load_chunks):
    data_url = make_data_url(PNG, "image/jpeg")  # the content decides the type
    values = ["a.png", "../data/a.png", data_url, ["a.png"], None, ""]
    (chunk,) = load_chunks(*({"photo": value, "note": "a.png"} for value in values), {})
    expected = [PNG_REFERENCE] * 3 + [[PNG_REFERENCE], None, ""]
    assert decode_case_chunk(chunk).inputs == [
        *({"photo": value, "note": "a.png"} for value in expected),
        {},
    ]
    assert {key: load() for key, load in chunk.image_loaders.items()} == {PNG_REFERENCE: PNG}


def test_paths_select_list_items_and_may_overlap(load_chunks):
    paths = ["input.*.url", "input[-1].url"]
    (chunk,) = load_chunks(["text", {"url": "a.png"}], images=paths)
    assert decode_case_chunk(chunk).inputs == [["text", {"url": PNG_REFERENCE}]]


@pytest.mark.parametrize("image_format", ["png", "jpeg", "gif", "webp"])
def test_format_loads_whole_and_not_truncated(load_chunks, working_directory, image_format):
    data = make_image(1, image_format, side=64)
    (working_directory / "data/b").write_bytes(data)
    (chunk,) = load_chunks({"photo": "b"})
    assert next(iter(chunk.image_loaders)).endswith(f".{image_format}")
    (working_directory / "data/b").write_bytes(data[: len(data) * 3 // 4])
    assert "damaged or truncated" in read_error(load_chunks, {"photo": "b"})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("cases.jsonl", "is not a PNG, JPEG, GIF or WebP image"),
        ("missing.png", "is not a file. Paths start at data/"),
        ("pipe.png", "is not a file"),
        ("../outside.png", "leads outside data/"),
        ("../missing.png", "leads outside data/"),
        ("link.png", "leads outside data/"),
        ("a\0.png", "not a valid path"),
        ("https://example.invalid/a.png", "is a URL, which is never fetched"),
        ("data:image/png;base64,!", "malformed data URL"),
        (make_data_url(b"<svg/>", "image/svg+xml"), "is not a PNG"),
        (7, "is 7, not a path or a data URL"),
        (["a.png"] * 101, "limit of 100 images"),
    ],
)
def test_unusable_value_is_located(load_chunks, working_directory, value, message):
    (working_directory / "outside.png").write_bytes(PNG)
    (working_directory / "data/link.png").symlink_to("../outside.png")
    os.mkfifo(working_directory / "data/pipe.png")
    error = read_error(load_chunks, *[{"photo": "a.png"}] * 200, {"photo": value})
    assert message in error
    assert all(text in error for text in ("data/cases.jsonl", "201", "input.photo"))


def test_listed_directory_is_allowed(load_chunks, working_directory):
    (working_directory / "photos").mkdir()
    (path := working_directory / "photos/b.png").write_bytes(PNG)
    inputs = {"photo": "../photos/b.png"}, {"photo": str(path)}
    assert "leads outside" in read_error(load_chunks, inputs[1])
    (chunk,) = load_chunks(*inputs, image_directories="photos")
    assert list(chunk.image_loaders) == [PNG_REFERENCE]


def test_size_limits(load_chunks, working_directory, monkeypatch):
    with (working_directory / "data/large.png").open("wb") as file:
        file.truncate(2**33)
    assert "limit of 20 MiB" in read_error(load_chunks, {"photo": "large.png"})
    Image.new("1", (8001, 8000)).save(buffer := BytesIO(), "png")
    assert "64,000,000 pixels" in read_error(
        load_chunks, {"photo": make_data_url(buffer.getvalue())}
    )
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES_PER_CASE", len(PNG))
    assert "of images for one case" in read_error(load_chunks, {"photo": ["a.png"] * 2})


def test_misspelled_path_is_rejected(load_chunks):
    assert 'no case has "input.photo"' in read_error(load_chunks, {"picture": "a.png"})
    assert "as in input.photo" in read_error(load_chunks, {"photo": "a.png"}, images="photo")


def test_limit_selects_images_and_changed_file_is_rejected(load_chunks, working_directory):
    (chunk,) = load_chunks({"photo": "a.png"}, {"photo": make_data_url(make_image(1))}, limit=1)
    assert list(chunk.image_loaders) == [PNG_REFERENCE]
    (working_directory / "data/a.png").write_bytes(make_image(2))
    with pytest.raises(InvalidSuiteError, match="changed while the cases were being read"):
        chunk.image_loaders[PNG_REFERENCE]()
