"""The order in which serial batches get a pool's slots, and the cost of choosing."""

import sys
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from evals_workers.messages import BatchEnvelope
from evals_workers.pool.batch_queue import QueuedBatch, SerialBatchQueue


def enqueue_batch(queue, batch_id, run_token, callable_key):
    envelope = BatchEnvelope(str(batch_id), run_token, "serial", [callable_key], [1.0])
    queue.enqueue(QueuedBatch(envelope, bytes))


def start_batches(queue):
    started = []
    while batch := queue.dequeue():
        queue.acquire_slot(batch.envelope)
        started.append(batch.envelope)
    return started


def test_small_run_overtakes_large_run_of_same_scorer():
    queue = SerialBatchQueue(2)
    for index in range(100):
        enqueue_batch(queue, index, "large", "scorer")
    first, _ = start_batches(queue)
    enqueue_batch(queue, "small", "small", "scorer")
    assert start_batches(queue) == []
    queue.release_slot(first)
    assert [batch.batch_id for batch in start_batches(queue)] == ["small"]


def test_scorer_without_slot_gets_extra_slot():
    queue = SerialBatchQueue(1)
    for index, key in enumerate(["slow", "slow", "fast", "third"]):
        enqueue_batch(queue, index, "run", key)
    assert [batch.callable_keys for batch in start_batches(queue)] == [["slow"], ["fast"]]


def test_dropping_run_keeps_other_runs():
    queue = SerialBatchQueue(1)
    for run_token in "aba":
        enqueue_batch(queue, run_token, run_token, "scorer")
    queue.drop_run("a")
    assert [batch.run_token for batch in queue] == ["b"]


@settings(max_examples=50)
@given(st.integers(1, 4), st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xyz"))))
def test_each_batch_starts_once_in_order_within_slot_limits(slot_count, groups):
    queue, running, finished = SerialBatchQueue(slot_count), [], []
    for index, group in enumerate(groups):
        enqueue_batch(queue, index, *group)
    while running := running + start_batches(queue):
        assert len(running) <= slot_count + 1
        assert max(Counter(batch.callable_keys[0] for batch in running).values()) <= slot_count
        finished.append(running.pop(0))
        queue.release_slot(finished[-1])
    started = [((item.run_token, *item.callable_keys), int(item.batch_id)) for item in finished]
    expected = sorted((group, index) for index, group in enumerate(groups))
    assert sorted(started, key=lambda item: item[0]) == expected


def count_calls_to_drain_queue(scorer_count):
    queue, events = SerialBatchQueue(2), Counter()
    for index in range(3 * scorer_count):
        enqueue_batch(queue, index, "run", str(index // 3))
    running = []
    sys.setprofile(lambda frame, event, argument: events.update([event]))
    try:
        while running := running + start_batches(queue):
            queue.release_slot(running.pop(0))
    finally:
        sys.setprofile(None)
    return events.total()


def test_scheduling_work_is_linear_in_scorer_count():
    assert count_calls_to_drain_queue(500) < 11 * count_calls_to_drain_queue(50)
