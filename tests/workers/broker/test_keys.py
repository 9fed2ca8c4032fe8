import pytest
from redis.crc import key_slot

from evals_workers.broker.keys import RedisKeys


def list_model_keys(keys):
    return [
        keys.get_ledger_key("t", "grants"),
        keys.get_cache_key("d"),
        keys.get_cache_index_key(),
        keys.get_provider_key("d", "pause"),
    ]


def test_cache_and_limit_keys_are_independent_of_wire_version():
    keys = RedisKeys("team")
    assert keys.get_batch_key("t:1") == "team:{evalfleet}:v3:run:t:1"
    assert keys.get_cache_key("d") == "team:{evalfleet}:models:v2:cache:d"
    assert list_model_keys(keys) == list_model_keys(RedisKeys("team", wire_version=4))


@pytest.mark.parametrize("namespace", ["evalfleet", "team:a", "{ef}"])
def test_all_keys_have_one_cluster_slot(namespace):
    keys = RedisKeys(namespace)
    run_keys = [keys.get_result_stream_key("t"), keys.get_unread_bytes_key("t"), keys.run_set_key]
    all_keys = [*list_model_keys(keys), *run_keys, keys.get_queue_key("w"), keys.worker_set_key]
    assert len({key_slot(key.encode()) for key in all_keys}) == 1
