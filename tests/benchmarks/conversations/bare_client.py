"""The floor: conversations over aiohttp, with no limits, retries, accounting or storage.

python bare_client.py CASES_PATH BASE_URL TURN_COUNT CONCURRENCY
"""

import asyncio
import sys
from pathlib import Path

import aiohttp
import orjson

cases_path, base_url, turn_count, concurrency = sys.argv[1:]
pending_cases, scores = list(map(orjson.loads, Path(cases_path).read_bytes().splitlines())), []


async def request_text(session, messages, prompt):
    messages.append({"role": "user", "content": prompt})
    body = {"model": "mock", "messages": messages}
    async with session.post(f"{base_url}/chat/completions", json=body) as response:
        messages.append(orjson.loads(await response.read())["choices"][0]["message"])
    return messages[-1]["content"]


async def run_conversations(session):
    while pending_cases:
        user = [{"role": "system", "content": f"You want: {pending_cases.pop()['input']['goal']}"}]
        assistant, text = [{"role": "system", "content": "You are a support agent."}], "Start."
        for _ in range(int(turn_count)):
            text = await request_text(session, assistant, await request_text(session, user, text))
        scores.append(bool(text))


async def main():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(run_conversations(session) for _ in range(int(concurrency))))
    print(orjson.dumps({"count": len(scores), "total": sum(scores), "seconds": None}).decode())


asyncio.run(main())
