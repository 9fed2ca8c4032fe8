"""The HTTP APIs of model providers: request encoding and reply parsing, without any I/O."""

from evals_workers.models.apis.anthropic import AnthropicApi
from evals_workers.models.apis.base import ApiDialect, ModelApi
from evals_workers.models.apis.chat_completions import ChatCompletionsApi
from evals_workers.models.apis.responses import ResponsesApi

MODEL_APIS: dict[str, ModelApi] = {
    "openai": ChatCompletionsApi(),
    "responses": ResponsesApi(),
    "anthropic": AnthropicApi(),
}

__all__ = ["MODEL_APIS", "ApiDialect", "ModelApi"]
