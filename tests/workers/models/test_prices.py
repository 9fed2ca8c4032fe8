import subprocess
import sys
from datetime import UTC, datetime

import pytest

from evals_workers.models.messages import TokenCounts
from evals_workers.models.providers import ProviderSpec
from tests.support.model_calls import make_call
from tests.support.model_server import MockCompletion

MILLION = 1_000_000
OPENAI_WRITE = {"cached_tokens": 0, "cache_write_tokens": MILLION}


def make_anthropic_write(tokens_1h):
    lifetimes = {
        "ephemeral_1h_input_tokens": tokens_1h,
        "ephemeral_5m_input_tokens": MILLION - tokens_1h,
    }
    return {"input_tokens": 0, "cache_creation_input_tokens": MILLION, "cache_creation": lifetimes}


@pytest.mark.parametrize(
    ("api", "usage_fields", "rates", "expected_usd"),
    [
        ("openai", {"prompt_tokens_details": OPENAI_WRITE}, {}, 1.25),
        ("responses", {"input_tokens_details": OPENAI_WRITE}, {}, 1.25),
        ("responses", {"input_tokens_details": OPENAI_WRITE}, {"cache_write": 1}, 1),
        ("anthropic", make_anthropic_write(0), {}, 1.25),
        ("anthropic", make_anthropic_write(MILLION), {}, 2),
        (
            "anthropic",
            make_anthropic_write(MILLION // 2),
            {"cache_write": 3, "cache_write_1h": 5},
            4,
        ),
    ],
)
def test_cache_writes_are_priced(model_server, worker, api, usage_fields, rates, expected_usd):
    completion = MockCompletion("a", token_counts=(MILLION, 0), usage_fields=usage_fields)
    model_server.responder = lambda _: completion
    worker(make_call(), api=api, price={"input": 1, "output": 1, **rates})
    assert worker.usage["costUsd"] == pytest.approx(expected_usd)


@pytest.mark.parametrize(
    ("settings", "vendor_id", "model"),
    [
        ({}, "openai", "gpt-4o-mini"),
        ({"api": "responses"}, "openai", "gpt-5.6"),
        ({"api": "anthropic"}, "anthropic", "claude-sonnet-4-5-20250929"),
        (
            {"base_url": "https://generativelanguage.googleapis.com/v1beta/openai"},
            "google",
            "gemini-2.5-pro",
        ),
    ],
)
@pytest.mark.parametrize("input_tokens", [5000, 200_000, 200_001, 400_000])
def test_list_price_agrees_with_library(settings, vendor_id, model, input_tokens):
    from genai_prices import Usage, calc_price

    usage = Usage(
        input_tokens=input_tokens, output_tokens=70, cache_read_tokens=900, cache_write_tokens=1100
    )
    calculation = calc_price(
        usage, model, provider_id=vendor_id, genai_request_timestamp=datetime.now(UTC)
    )
    price = ProviderSpec(**settings).get_price(model)
    cost_usd = price.compute_cost_usd(*TokenCounts(input_tokens, 70, 900, 1100))
    assert cost_usd == pytest.approx(float(calculation.total_price))


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({}, "no-such-model"),
        ({"api": "anthropic"}, "claude-sonnet-4-5-ultra"),
        ({"base_url": "http://127.0.0.1:8000/v1"}, "gpt-4o-mini"),
        ({"base_url": "https://api.openai.com.example.org/v1"}, "gpt-4o-mini"),
    ],
)
def test_other_model_or_address_has_no_list_price(settings, model):
    assert ProviderSpec(**settings).get_price(model) is None


def test_price_of_suite_wins_without_importing_library():
    program = """
import sys
from evals_workers.models.providers import ProviderSpec
assert ProviderSpec(price={"input": 7, "output": 7}).get_price("gpt-4o-mini").input == 7
assert ProviderSpec(base_url="https://gateway.example.org/v1").get_price("gpt-4o-mini") is None
assert "genai_prices" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
