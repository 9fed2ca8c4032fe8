import json
from functools import partial

import pytest

from evals_workers.registry import resolve_target

SHOP_SOURCE = '''
import time
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from evals_core import Execution


def add_item(name: Annotated[str, Field(description="Its name.")], state, count: int = 1):
    """Add an item to the cart."""
    state[name] = state.get(name, 0) + count
    return state


async def pay(method: Literal["card", "cash"], schema: bool = False) -> str:
    raise ValueError(f"{method} was declined")


def wait(seconds: float):
    time.sleep(seconds)


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


def append_item(name: str, state: Cart):
    state.items.append(name)


def take_anything(*values):
    pass


def echo(messages):
    return Execution(f"{len(messages)}: {messages[-1]['content']}", cost_usd=0.5)


async def call_then_answer(input, case):
    if input[-1]["role"] == "tool":
        return [*input, {"role": "assistant", "content": f"{case} {input[-1]['content']}"}]
    return {"content": "", "tool_calls": [{"name": "add_item", "arguments": {"name": "tea"}}]}
'''


@pytest.fixture
def make_conversation(tmp_path):
    """Return a function that resolves the target, by default with a model and a scripted user."""
    (tmp_path / "shop.py").write_text(SHOP_SOURCE)

    def resolve_conversation(**options):
        assistant = {"use": "chat", "with": {"provider": "main", "model": "m", "system": "Help."}}
        config = {"assistant": assistant, "user": {"turns": "input.turns"}, **options}
        target = resolve_target("conversation", json.loads(json.dumps(config)), tmp_path)
        target.validate()
        return target

    return resolve_conversation


@pytest.fixture
def converse(make_conversation, worker):
    """Return a function that runs one conversation, and returns its `Execution`."""

    def run_conversation(case_input=None, settings=None, **options):
        case_input = {"turns": ["Hi"]} if case_input is None else case_input
        call = partial(make_conversation(**options), case_input, {}, "case1", 0)
        return worker(call, **settings or {})

    return run_conversation
