"""The `conversation` target."""

from pathlib import Path
from typing import Any

from evals_core.declaration import PreparedCallable, require_range
from evals_core.targets import target
from evals_workers.invocation import require_option

DEFAULT_MAX_TURNS = 10
MAX_TURNS = 1000


# The key covers the participants' own keys and the tools' definitions, instead of their spelling.
@target(
    id="conversation",
    factory=True,
    sealed=True,
    unkeyed=("assistant", "user", "tools", "tool_timeout", "folder"),
    timeout=3600,
)
def execute_conversation(
    *,
    assistant: str | dict[str, Any],
    user: dict[str, Any],
    tools: list[str] | None = None,
    state: str | None = None,
    max_turns: int | None = None,
    max_tool_calls: int = 50,
    max_total_tokens: int = 500_000,
    tool_timeout: float = 300,
    folder: str = ".",
) -> PreparedCallable:
    """An assistant talks with a scripted or simulated user, and may call tools.

    The output is the assistant's last message, and scorers may ask for the `transcript`. A limit
    ends the conversation, and becomes the transcript's `stop_reason`.

    - `assistant`: a target such as `chat`, `http` or `module:function`. Its `input` is the list of
      the messages so far.
    - `user`: either `turns`, the path of a list of messages, or a `provider`, a `model` and a
      `prompt` that describes the user, with an optional `first_message` and sampling options.
    - `tools`: typed functions, each as `module:function`. A parameter named `state` receives an
      object that only the tools of this trial share.
    - `state`: the path of the initial state, such as `input.orders`.
    - `max_turns`: the limit on the user's messages: by default 10, or a script's length.
    - `max_tool_calls`: the limit on tool calls in the whole conversation.
    - `max_total_tokens`: the limit on the tokens that the assistant reads and writes in all calls.
    - `tool_timeout`: the seconds after which a tool's call fails the case.
    """
    from evals_workers.conversations import loop, preparation  # start-up time
    from evals_workers.conversations.tools import Toolbox

    if max_turns is None:
        max_turns = MAX_TURNS if "turns" in user else DEFAULT_MAX_TURNS
    require_range("max_turns", max_turns, 1, MAX_TURNS)
    require_range("max_tool_calls", max_tool_calls, 0)
    require_range("max_total_tokens", max_total_tokens, 1)
    require_option(tool_timeout > 0, "tool_timeout", f"must be above 0, not {tool_timeout}.")
    return preparation.prepare_conversation(
        preparation.resolve_assistant(assistant, Path(folder)),
        preparation.resolve_user(user, max_turns, Path(folder)),
        Toolbox(tools or (), Path(folder), tool_timeout),
        state,
        loop.ConversationLimits(max_turns, max_tool_calls, max_total_tokens),
    )
