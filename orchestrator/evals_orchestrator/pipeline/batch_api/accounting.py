"""The cost of batches: its reservation at submission, and its settlement at collection."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce

from evals_core.usage import CostQuote, CostStatistics, Usage, UsageCounter, add_usage
from evals_orchestrator.pipeline.batch_api.records import BatchRecord, QueueKey
from evals_orchestrator.pipeline.spend import RunSpend


class BatchAccount:
    """Records batches in the usage of a run, under the `labels` of its sources, and in its ledger.

    An open call is charged an estimate, so a run that stops never reports too little.
    """

    def __init__(
        self, spend: RunSpend, statistics: dict[str, CostStatistics], labels: Sequence[str]
    ) -> None:
        self._spend, self._statistics, self._labels = spend, statistics, labels

    def count_affordable_calls(self, key: QueueKey, quotes: Sequence[CostQuote]) -> int:
        """Return how many of the first `quotes` fit under the cap, beside all open calls."""
        if not (ledger := self._spend.ledger):
            return len(quotes)
        label = self._labels[key.source_index]
        return ledger.count_affordable_calls(label, key.group.account, quotes)

    def charge_calls(self, key: QueueKey, quotes: Sequence[CostQuote]) -> tuple[CostQuote, float]:
        """Charge the calls of a new batch. Return their total quote, and the estimate for each."""
        quote = reduce(CostQuote.add, quotes)
        statistics = self._statistics.get(key.group.account, CostStatistics())
        estimate_usd = statistics.estimate_cost(quote) / quote.call_count
        usage = _build_open_usage(quote.call_count, estimate_usd)
        self._spend.record_usage(self._labels[key.source_index], usage)
        return quote, estimate_usd

    def settle_calls(
        self, record: BatchRecord, usages: Mapping[int, Usage], quotes: Mapping[int, CostQuote]
    ) -> None:
        """Replace the estimates of calls by their `usages`, by id. An empty one was not billed."""
        total = _build_open_usage(-len(usages), record.estimate_usd)
        account = record.queue_key.group.account
        for call_id, usage in usages.items():
            record.quote = record.quote.add(quotes[call_id], sign=-1)
            if not usage:
                continue
            add_usage(total, {UsageCounter.CALLS: 1, UsageCounter.BATCHED_CALLS: 1, **usage})
            if (cost_usd := usage.get(UsageCounter.COST_USD)) is None:
                add_usage(total, {UsageCounter.ASSUMED_COST_USD: record.estimate_usd})
            else:
                statistics = self._statistics.setdefault(account, CostStatistics())
                statistics.add_call(cost_usd, quotes[call_id].prompt_usd)
        self._spend.record_usage(self._labels[record.queue_key.source_index], total)

    def update_reservations(self, records: Collection[BatchRecord]) -> None:
        """Make the ledger hold the cost of `records`, as it holds that of calls in flight."""
        if ledger := self._spend.ledger:
            reservations = [
                (self._labels[key.source_index], key.group.account, record.quote)
                for record in records
                for key in [record.queue_key]
            ]
            charged_usd = sum(record.estimate_usd * record.quote.call_count for record in records)
            ledger.set_batch_reservations(reservations, charged_usd)


def _build_open_usage(call_count: int, estimate_usd: float) -> Usage:
    return {
        UsageCounter.CALLS: call_count,
        UsageCounter.OPEN_CALLS: call_count,
        UsageCounter.BATCHED_CALLS: call_count,
        UsageCounter.ASSUMED_COST_USD: call_count * estimate_usd,
    }
