"""The queue of serial batches, which shares a pool's slots fairly between runs and callables."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from evals_workers.messages import BatchEnvelope

BatchClaimer = Callable[[], bytes | None]
"""Returns the message of a batch, or None if the batch is no longer available."""

_GroupKey = tuple[str, ...]


class QueuedBatch(NamedTuple):
    envelope: BatchEnvelope
    claim: BatchClaimer


class SerialBatchQueue:
    """Gives each free slot to the group that occupies the fewest, and has waited the longest.

    A group is the batches of one run for the same callables, in the order of their arrival. One
    extra slot serves callables that occupy no slot, so a fast scorer never waits behind a slow one.
    """

    def __init__(self, slot_count: int) -> None:
        self._busy_slot_count = 0
        self._slot_count = slot_count
        self._groups: OrderedDict[_GroupKey, OrderedDict[str, QueuedBatch]] = OrderedDict()
        self._slot_counts_by_group: Counter[_GroupKey] = Counter()
        self._slot_counts_by_callable: Counter[str] = Counter()

    def __iter__(self) -> Iterator[BatchEnvelope]:
        return (batch.envelope for group in self._groups.values() for batch in group.values())

    def enqueue(self, batch: QueuedBatch) -> None:
        group = self._groups.setdefault(_get_group_key(batch.envelope), OrderedDict())
        group[batch.envelope.batch_id] = batch

    def dequeue(self) -> QueuedBatch | None:
        """Remove and return the next batch, or return None if no batch can start."""
        if (group_key := self._select_group()) is None:
            return None
        group = self._groups.pop(group_key)
        _, batch = group.popitem(last=False)
        if group:
            self._groups[group_key] = group
        return batch

    def drop_run(self, run_token: str | None) -> None:
        """Remove the batches of one run, or of every run if `run_token` is None."""
        for group_key in [key for key in self._groups if run_token in (None, key[0])]:
            del self._groups[group_key]

    def acquire_slot(self, envelope: BatchEnvelope) -> None:
        self._update_slot_counts(envelope, +1)

    def release_slot(self, envelope: BatchEnvelope) -> None:
        self._update_slot_counts(envelope, -1)

    def _select_group(self) -> _GroupKey | None:
        """Scan only as far as the first idle group, so the cost is bounded by the busy slots."""
        if self._busy_slot_count > self._slot_count:
            return None
        needs_extra_slot = self._busy_slot_count == self._slot_count
        busy_callables, busy_groups = self._slot_counts_by_callable.keys(), []
        for group_key in self._groups:
            if needs_extra_slot and not busy_callables.isdisjoint(group_key[1:]):
                continue
            if group_key not in self._slot_counts_by_group:
                return group_key
            busy_groups.append(group_key)
        return min(busy_groups, key=self._slot_counts_by_group.__getitem__, default=None)

    def _update_slot_counts(self, envelope: BatchEnvelope, change: int) -> None:
        self._busy_slot_count += change
        _update_count(self._slot_counts_by_group, _get_group_key(envelope), change)
        for callable_key in envelope.callable_keys:
            _update_count(self._slot_counts_by_callable, callable_key, change)


def _get_group_key(envelope: BatchEnvelope) -> _GroupKey:
    return envelope.run_token, *envelope.callable_keys


def _update_count[K](counts: Counter[K], key: K, change: int) -> None:
    """Add `change` to a count, and remove the key when it reaches zero."""
    counts[key] += change
    if not counts[key]:
        del counts[key]
