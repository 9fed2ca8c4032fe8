"""Image files for tests, and the images of a request to the mock model server."""

import random
from base64 import b64decode, b64encode
from io import BytesIO

from PIL import Image


def make_image(seed=0, image_format="png", side=16):
    """Return an image of noise, which differs for each `seed`."""
    pixels, buffer = random.Random(seed).randbytes(3 * side * side), BytesIO()
    Image.frombytes("RGB", (side, side), pixels).save(buffer, image_format)
    return buffer.getvalue()


def make_data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{b64encode(data).decode()}"


def list_content(request):
    """Return the text and the (media type, bytes) pairs in the last message of `request`.

    It fails unless each part has the form that the API at the request's path defines.
    """
    content = (request.body.get("messages") or request.body["input"])[-1]["content"]
    api = request.path.rpartition("/")[2]
    return [content] if isinstance(content, str) else [_read_part(api, part) for part in content]


def list_images(request):
    return [part[1] for part in list_content(request) if not isinstance(part, str)]


def join_text(request):
    """Return the text of the last message, with `<image>` for each image."""
    return "".join(part if isinstance(part, str) else "<image>" for part in list_content(request))


def _read_part(api, part):
    match api, part:
        case ("completions" | "messages", {"type": "text", "text": text}) | (
            "responses",
            {"type": "input_text", "text": text},
        ):
            assert text.strip()
            return text
        case "messages", {"type": "image", "source": {"type": "base64"} as source}:
            return source["media_type"], b64decode(source["data"], validate=True)
        case ("completions", {"type": "image_url", "image_url": {"url": url}}) | (
            "responses",
            {"type": "input_image", "image_url": url},
        ):
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            return media_type, b64decode(data, validate=True)
    raise AssertionError(f"{part} is not a part of the API {api}")
