"""Runs with default settings against a loopback server that limits its calls."""

from dataclasses import dataclass
from statistics import median

from tests.support.model_server import MockModelServer, make_error_response

CHAT_TARGET = {"use": "chat", "with": {"provider": "main", "model": "m"}}


class LimitedModelServer(MockModelServer):
    """Enforces a `ServerLimit`. With `states_limit`, its responses have a rate limit header."""

    def __init__(self, limit, service_seconds, states_limit=False):
        super().__init__(self._admit_request)
        self.limit, self.service_seconds, self.rejected_count = limit, service_seconds, 0
        self.accepted_requests = []
        self._states_limit = states_limit

    def measure_use(self):
        requests = self.accepted_requests
        seconds = max(request.ended_at for request in requests) - requests[0].received_at
        latency = median(request.ended_at - request.received_at for request in requests)
        return CapacityUse(
            seconds,
            len(requests) / seconds / self.limit.get_calls_per_second(self.service_seconds),
            self.rejected_count / len(self.requests),
            latency / self.service_seconds,
        )

    async def _handle_request(self, request):
        response = await super()._handle_request(request)
        if self._states_limit:
            response.headers["x-ratelimit-limit-requests"] = str(self.limit.calls_per_minute)
        return response

    def _admit_request(self, request):
        latency = self.limit.admit_call(request.received_at, self.service_seconds)
        if latency is None:
            self.rejected_count += 1
            return make_error_response(429)
        self.latency_seconds = latency
        self.accepted_requests.append(request)
        return "ok"


@dataclass
class CapacityUse:
    """`slowdown` is the median latency as a multiple of the server's service time."""

    seconds: float
    utilization: float
    rejected_fraction: float
    slowdown: float


def write_chat_suite(cli, server, case_count, **settings):
    """Write suite.yaml, whose `chat` target calls `server` once for each case."""
    cli.write_file("cases.jsonl", [{"input": f"q{n}", "expected": "ok"} for n in range(case_count)])
    suite = {
        "name": "live",
        "cases": "cases.jsonl",
        "target": CHAT_TARGET,
        "scorers": {"ok": "exact"},
    }
    providers = {"main": server.build_provider_config()}
    cli.write_file("suite.yaml", suite | {"providers": providers} | settings)
