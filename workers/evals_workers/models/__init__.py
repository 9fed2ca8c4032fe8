"""Calls to language models, with shared rate limits, retries, a cache and cost accounting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evals_workers.models.client import ask
    from evals_workers.models.messages import ModelError, Reply

__all__ = ["ModelError", "Reply", "ask"]


def __getattr__(name: str) -> Any:
    # Every run imports `providers` from this package, but only some need the client.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'client' if name == 'ask' else 'messages'}"), name)
