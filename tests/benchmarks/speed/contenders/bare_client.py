"""The floor for a judge: an HTTP client that keeps MAX_IN_FLIGHT requests open."""

import asyncio
import sys

import aiohttp
import orjson
from scoring import MAX_IN_FLIGHT, load_cases, print_score_totals


async def main(pending_cases, url, scores):
    async def send_requests(session):
        while pending_cases:
            case = pending_cases.pop()
            prompt = f"Grade this.\n{case['input']}\n{case['output']}"
            body = {"model": "mock", "messages": [{"role": "user", "content": prompt}]}
            async with session.post(url, json=body) as response:
                content = orjson.loads(await response.read())["choices"][0]["message"]["content"]
            scores.append(orjson.loads(content)["score"])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(send_requests(session) for _ in range(MAX_IN_FLIGHT)))
    print_score_totals(scores)


asyncio.run(main(load_cases(), f"{sys.argv[2]}/chat/completions", []))
