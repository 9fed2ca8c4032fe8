"""A mock chat endpoint on loopback that returns a score of 1 after a delay.

python judge_server.py PORT SECONDS
"""

import asyncio
import sys

import orjson
from aiohttp import web

LATENCY_SECONDS = float(sys.argv[2])
MESSAGE = {"role": "assistant", "content": '{"reason": "fine", "score": 1}'}
RESPONSE_BODY = orjson.dumps(
    {
        "id": "reply_1",
        "object": "chat.completion",
        "created": 0,
        "model": "mock",
        "choices": [{"index": 0, "finish_reason": "stop", "message": MESSAGE}],
        "usage": {"prompt_tokens": 200, "completion_tokens": 10, "total_tokens": 210},
    }
)


async def handle_completion(request):
    await request.read()
    await asyncio.sleep(LATENCY_SECONDS)
    return web.Response(body=RESPONSE_BODY, content_type="application/json")


app = web.Application()
app.router.add_post("/v1/chat/completions", handle_completion)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=1024, access_log=None)
