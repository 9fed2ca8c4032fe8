"""Functions that call the provider "main", for the `worker` fixture to await."""

import asyncio

from evals_workers.models import ask
from tests.support.model_server import MockCompletion, respond_in_sequence

PRICE = {"input": 10, "output": 100}  # $0.003 for the default token counts of a MockCompletion
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Looks it up.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


def make_call(prompt="hi", **options):
    """Return a function that calls `ask` once."""
    return lambda: ask(prompt, **{"provider": "main", "model": "m", **options})


def make_concurrent_calls(call_count):
    """Return a function that calls `ask` concurrently, and returns the replies and exceptions."""
    calls = [make_call(str(index)) for index in range(call_count)]
    return lambda: asyncio.gather(*(call() for call in calls), return_exceptions=True)


def call_tools_and_continue(worker, api):
    """Have the model call two tools, send their results back, and return both replies."""
    tool_calls = [(f"call_{number}", "get_weather", {"city": "Oslo"}) for number in (1, 2)]
    completion = MockCompletion(None, tool_calls=tool_calls)
    worker.model_server.responder = respond_in_sequence(completion, "Sunny.")
    messages = [{"role": "user", "content": "How is the weather?"}]
    first_reply = worker(make_call(messages, tools=[WEATHER_TOOL]), api=api)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}
        for call in first_reply.tool_calls
    ]
    conversation = messages + first_reply.messages + results
    return first_reply, worker(make_call(conversation, tools=[WEATHER_TOOL]), api=api)
