"""Image data in a case reaches a judge as an image, and never as text."""

import json
from base64 import b64encode, encodebytes, urlsafe_b64encode
from functools import partial
from urllib.parse import quote

import pytest

from evals_core import Inconclusive
from evals_workers.builtins.model_based import score_with_judge
from evals_workers.judges.images import split_image_data
from tests.support.images import join_text, list_images, make_data_url, make_image

JUDGE = score_with_judge.using(provider="main", model="m", rubric="It is right.")
PNG = make_image()
BASE64, DATA_URL = b64encode(PNG).decode(), make_data_url(PNG)


@pytest.mark.parametrize(
    "encoded",
    [
        DATA_URL,
        BASE64,
        make_data_url(PNG, "image/jpg;name=a.jpg"),
        urlsafe_b64encode(PNG).decode(),
        encodebytes(PNG).decode().strip(),
        json.dumps(encodebytes(PNG).decode().strip())[1:-1],
        DATA_URL.replace("base64," + BASE64, "base64," + BASE64.replace("/", "\\/")),
        "data:image/png;base64," + quote(BASE64, safe=""),
    ],
    ids=range(8),
)
def test_encodings_are_detected(encoded):
    assert split_image_data(f"See\n{encoded}\nabove") == ["See\n", DATA_URL, "\nabove"]


@pytest.mark.parametrize("image_format", ["jpeg", "gif", "webp"])
def test_bare_base64_is_detected_in_each_format(image_format):
    data = make_image(1, image_format)
    expected_url = make_data_url(data, f"image/{image_format}")
    assert split_image_data(f'"{b64encode(data).decode()}"') == ['"', expected_url, '"']


@pytest.mark.parametrize(
    "text",
    [
        "src = `data:image/png;base64,${data}`",
        f"It starts with {DATA_URL[:100]}...",
        b64encode(b"RIFF\0\0\0\0WAVE" + bytes(100)).decode(),
        "/usr/9j/" + "a" * 100,
    ],
    ids=range(4),
)
def test_other_text_is_unchanged(text):
    assert split_image_data(text) == [text]


@pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])
def test_judge_receives_images_of_any_field(model_server, worker, api):
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    judge = JUDGE.using(rubric="It is long. " * 400 + "It shows {{ metadata.photo }}.")
    fields = {"input": messages, "output": {"b64_json": BASE64}, "metadata": {"photo": DATA_URL}}
    score = worker(partial(judge, **fields), api=api)
    (request,) = model_server.requests
    assert list_images(request) == [PNG] * 3
    assert "<input>\n[user]\n  <image>\n</input>" in join_text(request)
    assert BASE64[:20] not in join_text(request) + json.dumps(score.meta)


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (make_data_url(make_image(1, "bmp"), "image/bmp"), "is not PNG, JPEG, GIF or WebP"),
        ([DATA_URL] * 101, "limit of 100 images"),
        (f"evalfleet-image:{'0' * 64}.png", "is not an image of this run"),
    ],
    ids=range(3),
)
def test_unusable_image_is_inconclusive(model_server, worker, output, reason):
    result = worker(partial(JUDGE, input="q", output=output))
    assert isinstance(result, Inconclusive)
    assert reason in result.reason
    assert not model_server.requests
