"""The cost of one call: its quote before it is sent, and its usage afterwards."""

from functools import partial

from evals_core.usage import CostQuote, Usage, UsageCounter
from evals_workers.models.connection import EncodedRequest, ProviderResponse
from evals_workers.models.limits.pacing import CallSize
from evals_workers.models.messages import Reply, TokenCounts
from evals_workers.models.prices import Price
from evals_workers.models.providers import BYTES_PER_TOKEN, estimate_reply_tokens

_ASSUMED_MAX_OUTPUT_TOKENS = 4096


def build_quote(encoded: EncodedRequest, price: Price | None) -> CostQuote | None:
    """Return the quote for sending `encoded` live, or None without a price."""
    if not price:
        return None
    reply_tokens = estimate_reply_tokens(encoded.max_output_tokens)
    max_tokens = encoded.max_output_tokens or _ASSUMED_MAX_OUTPUT_TOKENS
    compute_cost = partial(price.compute_cost_usd, encoded.estimated_input_tokens)
    return CostQuote(1, compute_cost(0), compute_cost(reply_tokens), compute_cost(max_tokens))


def compute_token_usage(counts: TokenCounts, price: Price | None, price_factor: float = 1) -> Usage:
    """Return the usage of a call that is billed at `price_factor` times `price`."""
    usage: Usage = {
        UsageCounter.INPUT_TOKENS: counts.input_tokens,
        UsageCounter.OUTPUT_TOKENS: counts.output_tokens,
    }
    if not price:
        return usage | {UsageCounter.UNPRICED_CALLS: 1}
    return usage | {UsageCounter.COST_USD: price_factor * price.compute_cost_usd(*counts)}


def compute_usage(response: ProviderResponse, price: Price | None, estimate: CallSize) -> Usage:
    """Return the usage of an attempt. The account estimates the cost of one without a reply."""
    if response.token_counts:
        return compute_token_usage(response.token_counts, price)
    if not response.is_billable:
        return {}
    usage: Usage = {UsageCounter.UNKNOWN_USAGE_CALLS: 1}
    if price and isinstance(reply := response.result, Reply):
        text_tokens = len(reply.text + (reply.reasoning or "")) / BYTES_PER_TOKEN
        token_counts = estimate.input_tokens, max(estimate.output_tokens, text_tokens)
        usage[UsageCounter.ASSUMED_COST_USD] = price.compute_cost_usd(*token_counts)
    return usage
